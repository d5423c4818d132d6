#include "lib/Sizes/BranchSizes.h"

using namespace mlir;

namespace attn {

/// Where one side of a branch takes a size from: a type, or a tensor outside.
static std::optional<Extent> findOutside(scf::YieldOp yield, Extent result) {
  std::optional<Extent> extent =
      Extent(yield.getOperand(cast<OpResult>(result.tensor).getResultNumber()),
             result.dimension);
  while (extent && ShapedType::isDynamic(extent->staticSize()) &&
         extent->tensor.getParentBlock() == yield->getBlock())
    if (auto cast = extent->tensor.getDefiningOp<tensor::CastOp>())
      extent->tensor = cast.getSource();
    else
      extent = findSource(*extent);
  return extent;
}

std::optional<Extent> findCommonSource(scf::IfOp branch, Extent result) {
  std::optional<Extent> first = findOutside(branch.thenYield(), result);
  std::optional<Extent> second = findOutside(branch.elseYield(), result);
  bool agree = first && second && first->staticSize() == second->staticSize() &&
               (ShapedType::isStatic(first->staticSize()) ||
                (first->tensor == second->tensor &&
                 first->dimension == second->dimension));
  return agree ? first : std::nullopt;
}

LogicalResult resolveSizeOfBranch(tensor::DimOp op, PatternRewriter &rewriter) {
  std::optional<Extent> source;
  if (op.getSource().getDefiningOp<scf::IfOp>() && op.getConstantIndex())
    source = findSource({op.getSource(), *op.getConstantIndex()});
  if (!source)
    return rewriter.notifyMatchFailure(op, "no branch has a common size here");
  Builder b(op.getLoc(), rewriter);
  rewriter.replaceOp(op, sizeOf(b, *source).value());
  return success();
}

} // namespace attn
