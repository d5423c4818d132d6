// Folders and canonicalisation patterns.

#include "dialect/Loads.h"
#include "dialect/ScoreRegions.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace attn;

/// A transpose of the last two dimensions of `rhs` becomes `transpose_rhs`.
LogicalResult MatmulOp::canonicalize(MatmulOp op, PatternRewriter &rewriter) {
  auto transpose = op.getRhs().getDefiningOp<linalg::TransposeOp>();
  if (!transpose)
    return rewriter.notifyMatchFailure(op, "the right side is not transposed");
  auto order = llvm::to_vector(transpose.getPermutation());
  std::ranges::reverse(MutableArrayRef(order).take_back(2));
  if (!llvm::is_sorted(order))
    return rewriter.notifyMatchFailure(op, "the transpose moves the batch");
  rewriter.modifyOpInPlace(op, [&] {
    op.getRhsMutable().assign(transpose.getInput());
    op.setTransposeRhs(!op.getTransposeRhs());
  });
  return success();
}

OpFoldResult ScaleOp::fold(FoldAdaptor adaptor) {
  if (auto factor = dyn_cast_if_present<FloatAttr>(adaptor.getFactor())) {
    getFactorMutable().clear();
    setConstant(APFloat(factor.getValueAsDouble()));
    return getResult();
  }
  if (getConstant() && getConstant()->isExactlyValue(1.0))
    return getInput();
  return {};
}

OpFoldResult MaskOp::fold(FoldAdaptor adaptor) {
  auto inner = getInput().getDefiningOp<MaskOp>();
  bool repeats = inner && (isCausal() || isBoolean()) &&
                 inner.getRule() == getRule() &&
                 inner.getAlignment() == getAlignment();
  Attribute rule = adaptor.getRule();
  bool hidesNothing =
      rule && (isBoolean() ? matchPattern(rule, m_One())
                           : matchPattern(rule, m_AnyZeroFloat()));
  if (repeats || hidesNothing)
    return getInput();
  if (!rule || !isCausal() || !matchPattern(rule, m_Zero()))
    return {};
  getRuleMutable().clear();
  setAlignment(Alignment::TopLeft);
  return getResult();
}

/// Whether a region yields its first argument and nothing else.
static bool isIdentity(Region &region) {
  return !region.empty() && llvm::equal(region.front().back().getOperands(),
                                        region.getArguments().take_front());
}

static Region *findIdleRegion(AttentionOp op) {
  if (!op.getSegments() && isIdentity(op.getScore()))
    return &op.getScore();
  if (Region &mask = op.getMask();
      !mask.empty() && matchPattern(mask.front().back().getOperand(0), m_One()))
    return &mask;
  for (Region *region : {&op.getWeight(), &op.getEpilogue()})
    if (isIdentity(*region))
      return region;
  return nullptr;
}

bool attn::eraseUnusedCaptures(MutableOperandRange captures,
                               SmallVector<Region *> regions) {
  llvm::erase_if(regions, [](Region *region) { return region->empty(); });
  unsigned count = captures.size();
  for (unsigned capture : llvm::reverse(llvm::seq(count))) {
    auto argumentOf = [&](Region *region) {
      return region->getArguments().take_back(captures.size())[capture];
    };
    if (!llvm::all_of(regions, [&](Region *region) {
          return argumentOf(region).use_empty();
        }))
      continue;
    for (Region *region : regions)
      region->eraseArgument(argumentOf(region).getArgNumber());
    captures.erase(capture);
  }
  return captures.size() < count;
}

/// Drops regions that change nothing, and captures that no region uses.
LogicalResult AttentionOp::canonicalize(AttentionOp op,
                                        PatternRewriter &rewriter) {
  if (Region *idle = findIdleRegion(op)) {
    rewriter.eraseBlock(&idle->front());
    return success();
  }
  rewriter.startOpModification(op);
  if (eraseUnusedCaptures(op.getCapturesMutable(), findCapturingRegions(op)) ||
      eraseUnusedCaptures(op.getEpilogueCapturesMutable(),
                          {&op.getEpilogue()})) {
    rewriter.finalizeOpModification(op);
    return success();
  }
  rewriter.cancelOpModification(op);
  return rewriter.notifyMatchFailure(op, "every region and capture is used");
}

/// Where only the statistic is used, every weight becomes 0. Kernels then do
/// not read V.
static LogicalResult dropUnusedWeights(AttentionOp op,
                                       PatternRewriter &rewriter) {
  if (op.getNumResults() < 2 || !op.getResult(0).use_empty() ||
      op.getLaterRegions().empty())
    return rewriter.notifyMatchFailure(op, "the weights are needed");
  Region &region = op.getUnnormalized() ? op.getScore() : op.getWeight();
  if (!region.empty() &&
      matchPattern(region.front().back().getOperand(0), m_AnyZeroFloat()))
    return rewriter.notifyMatchFailure(op, "the weights are 0 already");

  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  if (region.empty())
    addIdentityBody(b, region);
  Operation *yield = &region.front().back();
  b.setInsertionPoint(yield);
  SmallVector<Value> results = {
      arith::ConstantOp::create(b, b.getF32FloatAttr(0))};
  if (op.getReduction())
    results.push_back(yield->getOperands().back());
  rewriter.modifyOpInPlace(yield, [&] { yield->setOperands(results); });
  if (!op.getEpilogue().empty())
    rewriter.eraseBlock(&op.getEpilogue().front());
  return success();
}

namespace {

/// Reads past a cast that only forgets sizes. Upstream's pattern for this
/// crashes on an op with an empty region, so this one comes first.
struct SkipCasts : OpInterfaceRewritePattern<DestinationStyleOpInterface> {
  using OpInterfaceRewritePattern::OpInterfaceRewritePattern;

  LogicalResult matchAndRewrite(DestinationStyleOpInterface op,
                                PatternRewriter &rewriter) const override {
    if (!isa<AttnDialect>(op->getDialect()) || op->getNumRegions() == 0 ||
        !tensor::hasFoldableTensorCastOperand(op))
      return rewriter.notifyMatchFailure(op, "no cast feeds a fused op");
    SmallVector<Type> types(op->getResultTypes());
    Operation *copy = rewriter.clone(*op);
    copy->setOperands(tensor::getUpdatedOperandsAfterCastOpFolding(op, types));
    SmallVector<Value> results;
    for (auto [result, type] : llvm::zip_equal(copy->getResults(), types)) {
      Type declared = result.getType();
      result.setType(type);
      results.push_back(
          rewriter.createOrFold<tensor::CastOp>(op.getLoc(), declared, result));
    }
    rewriter.replaceOp(op, results);
    return success();
  }
};

} // namespace

void AttentionOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                              MLIRContext *context) {
  patterns.add(canonicalize);
  patterns.add(dropUnusedWeights);
  patterns.add<SkipCasts>(context, /*benefit=*/2);
}

LogicalResult RequireOp::canonicalize(RequireOp op, PatternRewriter &rewriter) {
  if (!matchPattern(op.getCondition(), m_One()))
    return rewriter.notifyMatchFailure(op, "the condition may be false");
  rewriter.eraseOp(op);
  return success();
}
