// Fails if fusion has left a matrix of scores in memory that is not a result.

#include "attn/Passes.h"
#include "dialect/Axes.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/Scope.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Reasons.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Fusion/UnraisedSoftmax.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {
#define GEN_PASS_DEF_REQUIREFUSIONPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static bool isReturned(Value tensor) {
  return llvm::any_of(tensor.getUsers(), llvm::IsaPred<func::ReturnOp>);
}

/// An op that needs `scores`, or a pointwise function of them, in memory that
/// is not a result's.
static Operation *findStoringUser(Value scores) {
  auto keepsUnstored = [](Operation *op) {
    return (isPointwise(op) || isa<SoftmaxOp>(op)) &&
           !isa<tensor::ExtractSliceOp>(op);
  };
  if (isReturned(scores))
    return nullptr;
  for (Operation *user : findBelow(scores, [&](Operation *op) {
         return keepsUnstored(op) && !isReturned(op->getResult(0));
       }))
    if (!keepsUnstored(user))
      return user;
  return nullptr;
}

/// Whether `op` multiplies two batches of sequences token by token, and a later
/// product sums over tokens. That is an attention, whatever lies between.
static bool pairsTokens(Operation *op) {
  auto sumsOverTokens = [](Operation *candidate) {
    auto product = dyn_cast<MatmulOp>(candidate);
    return product &&
           ShapedType::isDynamic(atColumns(shapeOf(product.getLhs())));
  };
  auto product = dyn_cast<MatmulOp>(op);
  return product && shapeOf(product.getRhs()).size() > 2 &&
         !sumsOverTokens(product) &&
         llvm::all_of(shapeOf(product).take_back(2), ShapedType::isDynamic) &&
         llvm::any_of(findDependents(product), sumsOverTokens);
}

/// A single query's distances take less memory than its keys do.
static bool isOneRowOfDistances(Operation *op) {
  auto softmax = dyn_cast<SoftmaxOp>(op);
  if (!softmax || shapeOf(softmax).size() < 2 || atRows(shapeOf(softmax)) != 1)
    return false;
  return llvm::any_of(findAbove(softmax.getInput(), isPointwise),
                      [](Operation *above) {
                        auto sum = dyn_cast<linalg::LinalgOp>(above);
                        return sum && sum.getNumReductionLoops() > 0 &&
                               !linalg::isaContractionOpInterface(sum);
                      });
}

static LogicalResult checkNotStored(Operation *op, Value scores) {
  Operation *user = findStoringUser(scores);
  if (!user || isOneRowOfDistances(op))
    return success();
  InFlightDiagnostic error = emitError(op->getLoc())
                             << "a score matrix would be stored: ";
  if (std::optional<Reason> reason = Reason::of(op))
    return error << reason->message();
  return error << "'" << user->getName() << "' needs all of it";
}

static LogicalResult checkNothingIsStored(ModuleOp module) {
  // Softmaxes go first, since they have a reason to tell.
  auto checkSoftmax = [](Operation *op) -> WalkResult {
    return isa<SoftmaxOp, linalg::SoftmaxOp>(op) && !op->hasAttr(kBlockAttr)
               ? checkNotStored(op, op->getResult(0))
               : success();
  };
  auto checkOther = [](Operation *op) -> WalkResult {
    if (isa<LogSumExpOp>(op))
      return checkNotStored(op, op->getOperand(0));
    return isa<DecayOp>(op) || op->hasAttr(kScoresAttr) || pairsTokens(op)
               ? checkNotStored(op, op->getResult(0))
               : success();
  };
  if (module.walk(checkSoftmax).wasInterrupted() ||
      module.walk(checkOther).wasInterrupted())
    return failure();
  if (Operation *power = findUnraisedSoftmax(module))
    return emitError(power->getLoc())
           << "a score matrix would be stored: these exponentials of a "
              "product are summed, but were not recognised as a softmax"
           << (module->hasAttr(kStandaloneAttr) ? ""
                                                : "; run attn-raise first");
  return success();
}

namespace {

struct RequireFusionPass : impl::RequireFusionPassBase<RequireFusionPass> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (failed(checkNothingIsStored(getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace attn
