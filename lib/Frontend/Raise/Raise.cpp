// Turns what exporters write into the graph ops that attn-fuse looks for.

#include "attn/Passes.h"
#include "lib/Analysis/MatchLog.h"
#include "lib/Emit/Scope.h"
#include "lib/Frontend/Raise/Guards.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/Transforms/Transforms.h"
#include "mlir/Dialect/Tosa/IR/TosaOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

#define DEBUG_TYPE "attn-raise"

namespace attn {
#define GEN_PASS_DEF_RAISEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static constexpr int kMaxRounds = 4;

linalg::GenericOp generalize(Operation *elementwise,
                             PatternRewriter &rewriter) {
  Builder b(elementwise->getLoc(), rewriter);
  Value result = elementwise->getResult(0);
  SmallVector<Indexed> inputs;
  for (Value operand : elementwise->getOperands())
    inputs.emplace_back(operand, loopsOf(result));
  Value empty =
      createEmpty(b, result.getType(), sizesOf(b, inputs.back().operand));
  Value mapped = mapTensors(b, inputs, whole(empty), [&](ArrayRef<Expr> x) {
    return Expr(b, clone(b, elementwise, getElementTypeOrSelf(result),
                         unwrap(x.drop_back()))
                       ->getResult(0));
  });
  rewriter.replaceOp(elementwise, mapped);
  return mapped.getDefiningOp<linalg::GenericOp>();
}

static void simplify(func::FuncOp function, FunctionSizes &sizes, MatchLog &log,
                     bool isStraight) {
  MLIRContext *context = function.getContext();
  RewritePatternSet patterns(context);
  Rewrites rewrites(patterns, sizes);
  addViewRewrites(rewrites);
  addSoftmaxRewrites(rewrites);
  addContractionRewrite(rewrites);
  addProductRewrites(rewrites);
  addPaddingRewrite(rewrites);
  addSliceRewrites(rewrites);
  if (isStraight)
    addGroupingRewrite(rewrites);
  addUnfoldingRewrites(rewrites);

  linalg::populateEraseUnusedOperandsAndResultsPatterns(patterns);
  linalg::FillOp::getCanonicalizationPatterns(patterns, context);
  linalg::TransposeOp::getCanonicalizationPatterns(patterns, context);
  memref::populateResolveRankedShapedTypeResultDimsPatterns(patterns);
  tensor::populateFoldTensorEmptyPatterns(patterns);
  tensor::ExpandShapeOp::getCanonicalizationPatterns(patterns, context);
  tensor::CollapseShapeOp::getCanonicalizationPatterns(patterns, context);
  patterns.add(&RequireOp::canonicalize);
  FrozenRewritePatternSet frozen(std::move(patterns));

  // Some rewrites wait for an op to have one user, and two may be the same.
  IRRewriter rewriter(context);
  auto merge = [&] {
    DominanceInfo dominance;
    bool changed = false;
    eliminateCommonSubExpressions(rewriter, dominance, function, &changed);
    return changed;
  };
  merge();
  for (int round = 0; round < kMaxRounds; ++round) {
    (void)applyPatternsGreedily(
        function, frozen,
        GreedyRewriteConfig().setUseTopDownTraversal().setListener(&log));
    if (!merge())
      break;
  }
}

/// Such a copy must stay: its source may be a stretch, whose elements overlap.
static bool isUpdatedCopy(Operation *op) {
  return isa<linalg::CopyOp>(op) &&
         llvm::any_of(op->getUses(), [](OpOperand &use) {
           auto user = dyn_cast<linalg::LinalgOp>(use.getOwner());
           return user && user.isDpsInit(&use);
         });
}

static void raise(func::FuncOp function) {
  IRRewriter rewriter(function);
  function.walk([&](linalg::LinalgOp op) {
    rewriter.setInsertionPoint(op);
    if (op.hasPureTensorSemantics() &&
        !isa<linalg::FillOp, linalg::TransposeOp>(op) && !isUpdatedCopy(op))
      (void)linalg::generalizeNamedOp(rewriter, op);
  });
  FunctionSizes sizes(function);
  sizes.simplify();
  MatchLog log(DEBUG_TYPE);
  simplify(function, sizes, log, /*isStraight=*/false);
  straightenScores(function, sizes);
  simplify(function, sizes, log, /*isStraight=*/true);
  expandGuards(function);
  dropSliceMarks(function);
}

namespace {

struct RaisePass : impl::RaisePassBase<RaisePass> {
  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    createConvertForeignPass()->getDependentDialects(registry);
  }

  /// attn-compile has done this before, and a user's pipeline has not.
  LogicalResult convertTosa() {
    WalkResult search = getOperation().walk([](Operation *op) {
      return isa_and_present<tosa::TosaDialect>(op->getDialect())
                 ? WalkResult::interrupt()
                 : WalkResult::advance();
    });
    if (!search.wasInterrupted())
      return success();
    OpPassManager pm(ModuleOp::getOperationName());
    pm.addPass(createConvertForeignPass());
    return runPipeline(pm, getOperation());
  }

  void runOnOperation() override {
    if (failed(convertTosa()))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.getBody().hasOneBlock() && !usesBuffers(function))
        raise(function);
  }
};

} // namespace
} // namespace attn
