// Computes the result of an elementwise op inside the op that reads it, where
// that saves a pass over memory and repeats no costly work.

#include "attn/Passes.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Transforms/Passes.h"

namespace attn {
#define GEN_PASS_DEF_FUSEELEMENTWISEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Keeps the time to compile a long chain linear in its length.
static constexpr size_t kMaxBodyOps = 256;

static size_t countOps(linalg::LinalgOp op) {
  return op.getBlock()->getOperations().size() - 1;
}

/// Whether each element of `use` is read just once.
static bool isReadOnce(linalg::GenericOp consumer, OpOperand &use) {
  AffineMap map = consumer.getMatchingIndexingMap(&use);
  for (auto [loop, size] : llvm::enumerate(consumer.getStaticLoopRanges()))
    if (size != 1 && !map.isFunctionOfDim(loop))
      return false;
  return llvm::all_of(use.get().getUses(), [&](OpOperand &other) {
    return other.getOwner() == consumer &&
           (consumer.isDpsInit(&other) ||
            consumer.getMatchingIndexingMap(&other) == map);
  });
}

static bool isWorthFusing(linalg::GenericOp producer,
                          linalg::GenericOp consumer, OpOperand &use) {
  if (!isPointwise(producer) || producer->getBlock() != consumer->getBlock() ||
      producer.payloadUsesValueFromOperand(producer.getDpsInitOperand(0)) ||
      countOps(producer) + countOps(consumer) > kMaxBodyOps)
    return false;
  // A broadcast or a transposition costs nothing to repeat.
  return countOps(producer) == 0 || isReadOnce(consumer, use);
}

static LogicalResult fuseProducer(linalg::GenericOp consumer,
                                  PatternRewriter &rewriter) {
  for (OpOperand *use : consumer.getDpsInputOperands()) {
    auto producer = use->get().getDefiningOp<linalg::GenericOp>();
    if (!producer || !linalg::areElementwiseOpsFusable(use) ||
        !isWorthFusing(producer, consumer, *use))
      continue;
    // An op that worked in place on its input now does so on the producer's.
    for (OpOperand &init : consumer.getDpsInitsMutable())
      if (init.get() == use->get() &&
          !consumer.payloadUsesValueFromOperand(&init))
        rewriter.modifyOpInPlace(
            consumer, [&] { init.set(producer.getDpsInits().front()); });
    FailureOr<linalg::ElementwiseOpFusionResult> fusion =
        linalg::fuseElementwiseOps(rewriter, use);
    if (failed(fusion))
      continue;
    rewriter.replaceOp(consumer, fusion->fusedOp->getResults().take_back(
                                     consumer->getNumResults()));
    return success();
  }
  return rewriter.notifyMatchFailure(consumer, "no producer is worth fusing");
}

/// A fill or a splat becomes a scalar of the body.
static LogicalResult inlineUniformInputs(linalg::GenericOp op,
                                         PatternRewriter &rewriter) {
  for (OpOperand *input : op.getDpsInputOperands()) {
    Value argument = op.getMatchingBlockArgument(input);
    if (argument.use_empty())
      continue;
    SplatElementsAttr splat;
    auto fill = input->get().getDefiningOp<linalg::FillOp>();
    Value scalar = fill ? fill.value() : input->get();
    if (matchPattern(scalar, m_Constant(&splat)))
      scalar = arith::ConstantOp::create(rewriter, op.getLoc(),
                                         splat.getSplatValue<TypedAttr>());
    if (scalar.getType() != argument.getType())
      continue;
    rewriter.replaceAllUsesWith(argument, scalar);
    rewriter.modifyOpInPlace(op, [] {});
    return success();
  }
  return rewriter.notifyMatchFailure(op, "no input is uniform");
}

static bool dropsUnits(tensor::CollapseShapeOp op) {
  // No slice may be taken of a dimension that is known to be empty.
  return !llvm::is_contained(op.getType().getShape(), 0) &&
         isRankReducedType(op.getSrcType(), op.getType()) ==
             SliceVerificationResult::Success &&
         isOfUnits(op.getSrc(), op.getReassociationIndices());
}

/// Upstream copies a strided buffer to collapse it, but not to slice it.
static void sliceUnits(tensor::CollapseShapeOp op) {
  if (!dropsUnits(op))
    return;
  IRRewriter rewriter(op);
  rewriter.replaceOp(
      op, tensor::createCanonicalRankReducingExtractSliceOp(
              rewriter, op.getLoc(), op.getSrc(), op.getResultType()));
}

static LogicalResult generalize(linalg::TransposeOp op,
                                PatternRewriter &rewriter) {
  return linalg::generalizeNamedOp(rewriter, op);
}

namespace {

struct FuseElementwisePass
    : impl::FuseElementwisePassBase<FuseElementwisePass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add(fuseProducer, /*benefit=*/0);
    patterns.add(inlineUniformInputs);
    patterns.add(generalize);
    linalg::populateEraseUnusedOperandsAndResultsPatterns(patterns);
    // Among these, a power with a small constant exponent becomes products.
    populateMathAlgebraicSimplificationPatterns(patterns);
    (void)applyPatternsGreedily(getOperation(), std::move(patterns),
                                GreedyRewriteConfig().setUseTopDownTraversal());
    Scope scope(getOperation());
    resolveSizes(scope);

    auto findUnits = [](tensor::CollapseShapeOp op) {
      return dropsUnits(op) ? WalkResult::interrupt() : WalkResult::advance();
    };
    if (!getOperation().walk(findUnits).wasInterrupted())
      return;
    // Sizes must be as static as they will get. Upstream would take a later 1
    // for the unit that a slice drops.
    OpPassManager canonicalizer(ModuleOp::getOperationName());
    canonicalizer.addPass(createCanonicalizerPass());
    if (failed(runPipeline(canonicalizer, getOperation())))
      return signalPassFailure();
    getOperation().walk(sliceUnits);
    resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
