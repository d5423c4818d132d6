#include "lib/Emit/Strided.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

Expr widenCoordinate(Expr coordinate) {
  if (!coordinate.type().isInteger())
    return coordinate.toIndex();
  Builder &b = coordinate.builder();
  return {b, b.createOrFold<arith::IndexCastUIOp>(b.getIndexType(),
                                                  coordinate.value())};
}

Strided::Strided(Builder &b, Value memref) {
  auto metadata = memref::ExtractStridedMetadataOp::create(b, memref);
  auto materialize = [&](OpFoldResult number) {
    return Expr(b, getValueOrCreateConstantIndexOp(b, b.getLoc(), number));
  };
  elementType = getElementTypeOrSelf(memref);
  base = metadata.getBaseBuffer();
  offset = materialize(metadata.getConstifiedMixedOffset());
  sizes =
      llvm::map_to_vector<4>(metadata.getConstifiedMixedSizes(), materialize);
  strides =
      llvm::map_to_vector<4>(metadata.getConstifiedMixedStrides(), materialize);
}

Expr Strided::offsetOf(ArrayRef<Expr> coordinates) const {
  Expr sum = offset;
  for (auto [coordinate, stride] : llvm::zip_first(coordinates, strides))
    sum = sum + widenCoordinate(coordinate) * stride;
  return sum;
}

Strided Strided::choose(ValueRange operands, Expr which) {
  Builder &b = which.builder();
  Strided chosen(b, operands.front());
  for (auto [i, operand] : llvm::drop_begin(llvm::enumerate(operands))) {
    Strided other(b, operand);
    Expr isThis = equal(which, i);
    auto update = [&](Expr &field, Expr value) {
      if (!field.asConstant() || field.asConstant() != value.asConstant())
        field = select(isThis, value, field);
    };
    chosen.base = select(isThis, Expr(b, other.base), Expr(b, chosen.base));
    update(chosen.offset, other.offset);
    for (size_t dimension = 0; dimension < chosen.sizes.size(); ++dimension) {
      update(chosen.sizes[dimension], other.sizes[dimension]);
      update(chosen.strides[dimension], other.strides[dimension]);
    }
  }
  return chosen;
}

Expr Strided::matrixOffset(ArrayRef<Expr> rowCounts, ArrayRef<Expr> row) const {
  size_t rank = sizes.size() - 2;
  Exprs batch;
  for (auto [size, whole, coordinate] :
       llvm::zip(sizes, rowCounts.drop_back().take_back(rank),
                 row.drop_back().take_back(rank)))
    batch.push_back(size.asConstant() == 1 ? size.like(0)
                                           : coordinate / (whole / size));
  return offsetOf(batch);
}

Value Strided::flat() const {
  Builder &b = offset.builder();
  Expr last = offset;
  for (auto [size, stride] : llvm::zip_equal(sizes, strides))
    last = last + (size - 1) * stride;
  OpFoldResult extent = (last + 1).value(), unit = b.getIndexAttr(1);
  return memref::ReinterpretCastOp::create(
      b, MemRefType::get({ShapedType::kDynamic}, elementType), base,
      b.getIndexAttr(0), ArrayRef(extent), ArrayRef(unit));
}

Value applyLayout(Builder &b, Value buffer,
                  std::optional<ArrayRef<int64_t>> layout) {
  if (!layout)
    return buffer;
  auto order = AffineMap::getPermutationMap(*layout, b.getContext());
  return memref::TransposeOp::create(b, buffer, AffineMapAttr::get(order));
}

} // namespace attn
