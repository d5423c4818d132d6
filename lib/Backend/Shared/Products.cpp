#include "lib/Backend/Shared/Products.h"

#include "dialect/Tensors.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

Exprs countRows(Builder &b, ProductOp op) {
  Exprs sizes;
  for (int64_t i : llvm::seq<int64_t>(op.getRank() - 1))
    sizes.push_back(sizeOf(b, op.getRowExtent(i)));
  return sizes;
}

Expr countColumns(Builder &b, ProductOp op, unsigned output) {
  Value buffer = op.getOutputs()[output];
  Expr width = sizeOf(b, {buffer, kColumns});
  return op.isCache(output) ? width * atHeads(shapeOf(buffer)) : width;
}

static Expr findPosition(Builder &b, Value positions, ArrayRef<Expr> row) {
  if (positions.getType().isIndex())
    return {b, positions};
  SmallVector<Value> indices;
  for (auto [size, coordinate] : llvm::zip_first(shapeOf(positions), row))
    indices.push_back(size == 1 ? coordinate.like(0) : coordinate);
  return Expr(b, memref::LoadOp::create(b, positions, indices)).toIndex();
}

CacheRow::CacheRow(ProductOp op, const Strided &cache, ArrayRef<Expr> row) {
  Expr position =
      findPosition(row.back().builder(), op.getPositions(), row) + row.back();
  offset = cache.offsetOf(row.drop_back());
  offset = offset + position * cache.rowStride();
  isInside = position >= 0;
  isInside = isInside & (position < cache.rows());
}

} // namespace attn
