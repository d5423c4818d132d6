// Replaces matmul, pointwise ops, softmax, matmul with one attn.attention.
//
// Only the second product is replaced. What else uses the scores or the weights
// keeps the original ops alive, and they compute it beside the fused op.

#include "attn/Passes.h"
#include "lib/Emit/MapTensors.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/ExpandLayers.h"
#include "lib/Fusion/FuseProducts.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/PeelMasks.h"
#include "lib/Fusion/Retention/FuseRetention.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Fusion/SpelledSoftmax.h"
#include "lib/Fusion/WeightsInBlocks.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace attn {
#define GEN_PASS_DEF_FUSEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static SmallVector<Value> createOutputs(Builder &b, AttentionMatch &match) {
  // In terms of the product's operands, since its result is about to go.
  ReifiedRankedShapedTypeDims shapes;
  (void)reifyResultShapes(b, match.product, shapes);
  Exprs sizes =
      wrap(b, getValueOrCreateConstantIndexOp(b, b.getLoc(), shapes.front()));
  SmallVector<Value> outputs = {createEmpty(
      b, match.output.tensor.getType(),
      applyPermutation(sizes, invertPermutationVector(match.output.layout)))};
  if (match.logSumExp || match.softmax.getSink()) {
    ArrayRef<int64_t> rows = match.product.getType().getShape().drop_back();
    outputs.push_back(createEmpty(b,
                                  RankedTensorType::get(rows, b.getF32Type()),
                                  ArrayRef(sizes).drop_back()));
  }
  return outputs;
}

/// A sink takes exp(sink) / (exp(sink) + Σ exp(score)) of a row's weight, so it
/// is applied to the finished row.
static Value applySink(Builder &b, AttentionOp op, AttentionMatch &match) {
  auto loops = llvm::to_vector(llvm::seq<int64_t>(op.getRank()));
  ArrayRef<int64_t> layout = match.output.layout;
  return mapTensors(b,
                    {{op.getResult(1), layout.drop_back()},
                     {match.softmax.getSink(), layout.drop_back(2)}},
                    {op.getResult(0), loops}, [&](ArrayRef<Expr> x) {
                      Expr logSumExp = x[0], sink = x[1].toF32(), output = x[2];
                      Expr share = output.toF32() / (1 + exp(sink - logSumExp));
                      return select(equal(logSumExp, -INFINITY), output,
                                    share.to(output.type()));
                    });
}

static llvm::Expected<AttentionOp> fuse(AttentionMatch &match) {
  Builder b(match.softmax.getLoc(), match.product);
  Region score;
  Scalarizer scalarizer(b, score, match.dots, match.output.layout.size());
  scalarizer.yield(match.softmax.getInput());
  if (llvm::Error error = checkCaptures(match.dots, scalarizer.getCaptures()))
    return error;

  SmallVector<Value> outputs = createOutputs(b, match);
  auto op = AttentionOp::create(b, match.query.tensor, match.key.tensor,
                                match.value.tensor, outputs);
  if (match.pageTable)
    op.getPageTableMutable().assign(match.pageTable);
  op.getCapturesMutable().assign(scalarizer.getCaptures());
  op.setScale(APFloat(match.scale));
  op.setQueryLayoutAttr(match.query.getLayoutAttr());
  op.setKeyLayoutAttr(match.key.getLayoutAttr());
  op.setValueLayoutAttr(match.value.getLayoutAttr());
  op.setOutputLayoutAttr(match.output.getLayoutAttr());
  op.getScore().takeBody(score);
  widenFloats(op.getScore(), b.getF32Type());
  simplifyRegions(op);
  peelMask(op);
  absorbScale(op);
  simplifyRegions(op);
  absorbLocations(op, match.output.tensor);
  if (match.logSumExp)
    absorbLocations(op, match.logSumExp.getResult());

  match.output.tensor.replaceAllUsesWith(
      match.softmax.getSink() ? applySink(b, op, match) : op.getResult(0));
  if (match.logSumExp) {
    match.logSumExp.replaceAllUsesWith(convertFloats(
        b, op.getResult(1), getElementTypeOrSelf(match.logSumExp.getType())));
    sortTopologically(op->getBlock());
  }
  return op;
}

static StringRef describeRegions(AttentionOp op) {
  if (op.getScore().empty())
    return op.getMask().empty() ? "" : " with a mask";
  return op.getMask().empty() ? " with a score expression"
                              : " with a score expression and a mask";
}

/// Fuses each attention around `softmax`, or says why one stays as it is.
static llvm::Error fuseAround(SoftmaxOp softmax, const Target &target) {
  SmallVector<MatmulOp> products = findProductsAfter(softmax);
  if (products.empty())
    return llvm::createStringError(
        "the weights are not the left side of an attn.matmul");
  for (MatmulOp product : products) {
    llvm::Expected<AttentionMatch> match =
        matchAttention(softmax, product, target);
    if (!match)
      return match.takeError();
    llvm::Expected<AttentionOp> op = fuse(*match);
    if (!op)
      return op.takeError();
    emitRemark(op->getLoc())
        << "fused into one attention" << describeRegions(*op);
  }
  return llvm::Error::success();
}

/// An op that needs `scores`, or a pointwise function of them, in memory that
/// is not a result's.
static Operation *findStoringUser(Value scores, DenseSet<Operation *> &seen) {
  if (llvm::any_of(scores.getUsers(), llvm::IsaPred<func::ReturnOp>))
    return nullptr;
  for (Operation *user : scores.getUsers()) {
    if ((!isPointwise(user) && !isa<SoftmaxOp>(user)) ||
        isa<tensor::ExtractSliceOp>(user))
      return user;
    if (seen.insert(user).second)
      if (Operation *storing = findStoringUser(user->getResult(0), seen))
        return storing;
  }
  return nullptr;
}

namespace {

class FusePass : public impl::FusePassBase<FusePass> {
public:
  using Base::Base;
  void runOnOperation() override;

private:
  LogicalResult checkNothingIsStored();

  /// Why each softmax, or first product of a retention, did not fuse.
  FusionReasons reasons;
  /// The products that make scores of a fused op. Most are erased.
  DenseSet<Operation *> fusedProducts;
  /// The softmaxes of a few queries each, which take no quadratic memory.
  DenseSet<Operation *> blocks;
};

} // namespace

LogicalResult FusePass::checkNothingIsStored() {
  auto check = [&](Operation *op, Value scores) -> WalkResult {
    DenseSet<Operation *> seen;
    Operation *user = findStoringUser(scores, seen);
    if (!user)
      return success();
    InFlightDiagnostic error = emitError(op->getLoc())
                               << "a score matrix would be stored: ";
    if (reasons.contains(op->getLoc()))
      error << reasons[op->getLoc()];
    else
      error << "'" << user->getName() << "' needs all of it";
    return failure();
  };
  // Softmaxes go first, since they have a reason to tell.
  WalkResult result = getOperation().walk([&](Operation *op) {
    return isa<SoftmaxOp, linalg::SoftmaxOp>(op) && !blocks.contains(op)
               ? check(op, op->getResult(0))
               : WalkResult::advance();
  });
  if (result.wasInterrupted())
    return failure();
  result = getOperation().walk([&](Operation *op) {
    if (isa<LogSumExpOp>(op))
      return check(op, op->getOperand(0));
    if (isa<DecayOp>(op) || (isa<MatmulOp>(op) && fusedProducts.contains(op)))
      return check(op, op->getResult(0));
    return WalkResult::advance();
  });
  if (result.wasInterrupted())
    return failure();
  if (Operation *power = findSpelledSoftmax(getOperation()))
    return emitError(power->getLoc())
           << "a score matrix would be stored: these exponentials of a "
              "product are summed, but were not recognised as a softmax"
           << (getOperation()->hasAttr(kStandaloneAttr)
                   ? ""
                   : "; run attn-raise first");
  return success();
}

void FusePass::runOnOperation() {
  FailureOr<Target> target = Target::of(getOperation());
  if (failed(target))
    return signalPassFailure();
  Scope scope(getOperation());
  expandLayerOps(scope);
  resolveSizes(scope);
  reasons.clear();
  fusedProducts.clear();
  blocks.clear();

  SmallVector<SoftmaxOp> softmaxes;
  getOperation().walk([&](SoftmaxOp op) { softmaxes.push_back(op); });
  for (SoftmaxOp softmax : softmaxes) {
    if (llvm::Error error = fuseAround(softmax, *target)) {
      std::string &reason = reasons[softmax.getLoc()];
      reason = llvm::toString(std::move(error));
      emitRemark(softmax.getLoc()) << "not fused: " << reason;
    } else {
      fusedProducts.insert_range(findProductsBehind(softmax.getInput()));
      blocks.insert_range(reduceWeightsInBlocks(softmax));
    }
  }
  resolveSizes(scope);
  fusedProducts.insert_range(fuseRetentions(scope, *target, reasons));
  resolveSizes(scope);
  if (requireFusion && failed(checkNothingIsStored()))
    return signalPassFailure();
  fuseProducts(scope, *target);
}

} // namespace attn
