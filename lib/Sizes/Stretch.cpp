#include "lib/Sizes/Stretch.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace attn {

/// Names the one dimension that a slice does not take as it is.
static constexpr StringLiteral kStretchAttr = "attn.stretch";

std::optional<Stretch> Stretch::match(Operation *op) {
  auto slice = dyn_cast_if_present<tensor::ExtractSliceOp>(op);
  auto axis = slice ? op->getAttrOfType<IntegerAttr>(kStretchAttr) : nullptr;
  if (!axis || axis.getValue().uge(slice.getType().getRank()) ||
      slice.getType().getRank() != slice.getSourceType().getRank())
    return std::nullopt;
  auto i = static_cast<int64_t>(axis.getValue().getZExtValue());
  return Stretch{i, slice.getMixedSizes()[i], slice.getMixedStrides()[i]};
}

Value Stretch::apply(Builder &b, Value tensor, int64_t dimension) const {
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), tensor);
  SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
  SmallVector<OpFoldResult> steps(sizes.size(), b.getIndexAttr(1));
  sizes[dimension] = size;
  steps[dimension] = step;
  // Upstream takes no slice of a dimension that is known to be empty.
  if (llvm::any_of(sizes, isZeroInteger))
    return tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(tensor));
  auto slice = tensor::ExtractSliceOp::create(b, tensor, offsets, sizes, steps);
  slice->setAttr(kStretchAttr, b.getI64IntegerAttr(dimension));
  return slice;
}

} // namespace attn
