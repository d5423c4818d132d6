// Folders and canonicalisation patterns.

#include "dialect/AttnDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace attn;

/// A transpose of the last two dimensions of `rhs` becomes `transpose_rhs`.
LogicalResult MatmulOp::canonicalize(MatmulOp op, PatternRewriter &rewriter) {
  auto transpose = op.getRhs().getDefiningOp<linalg::TransposeOp>();
  if (!transpose)
    return failure();
  auto order = llvm::to_vector(transpose.getPermutation());
  std::swap(order.end()[-2], order.back());
  if (!llvm::is_sorted(order))
    return failure();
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

static Value yieldedBy(Region &region) {
  return region.front().getTerminator()->getOperand(0);
}

/// Drops regions that change nothing, and captures that no region uses.
LogicalResult AttentionOp::canonicalize(AttentionOp op,
                                        PatternRewriter &rewriter) {
  Region &score = op.getScore(), &mask = op.getMask();
  if (!score.empty() && yieldedBy(score) == score.getArgument(0)) {
    rewriter.eraseBlock(&score.front());
    return success();
  }
  if (!mask.empty() && matchPattern(yieldedBy(mask), m_One())) {
    rewriter.eraseBlock(&mask.front());
    return success();
  }

  unsigned count = op.getCaptures().size();
  for (unsigned capture = 0; capture < count; ++capture) {
    auto position = [&](Region &region) {
      return region.getNumArguments() - count + capture;
    };
    auto uses = [&](Region &region) {
      return !region.empty() &&
             !region.getArgument(position(region)).use_empty();
    };
    if (uses(score) || uses(mask))
      continue;
    rewriter.modifyOpInPlace(op, [&] {
      for (Region *region : {&score, &mask})
        if (!region->empty())
          region->eraseArgument(position(*region));
      op.getCapturesMutable().erase(capture);
    });
    return success();
  }
  return failure();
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
      return failure();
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
  patterns.add<SkipCasts>(context, /*benefit=*/2);
}

LogicalResult RequireOp::canonicalize(RequireOp op, PatternRewriter &rewriter) {
  if (!matchPattern(op.getCondition(), m_One()))
    return failure();
  rewriter.eraseOp(op);
  return success();
}
