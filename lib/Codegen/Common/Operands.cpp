#include "lib/Codegen/Common/Operands.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace attn;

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
    sum = sum + coordinate.toIndex() * stride;
  return sum;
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

Operands::Operands(Builder &b, PartialOp op)
    : query(b, op.getQuery()), key(b, op.getKey()), value(b, op.getValue()),
      output(b, op.getOutput()), queries(Expr(b, op.getQueries()).toI32()),
      hasHeads(op.getHeads()) {
  for (Value coordinate : op.getOrigin())
    origin.push_back(Expr(b, coordinate).toI32());
  rows = hasHeads ? queries * Expr(b, op.getHeads()).toI32() : queries;
  keyHead = key.offsetOf(batchIn(key, origin));
  valueHead = value.offsetOf(batchIn(value, origin));
}

Exprs Operands::coordinatesOf(Expr row) const {
  Exprs coordinates = origin;
  if (hasHeads) {
    Expr &head = coordinates[coordinates.size() - 2];
    head = head + row / queries;
    row = row % queries;
  }
  coordinates.back() = coordinates.back() + row;
  return coordinates;
}

Exprs Operands::batchIn(const Strided &operand, ArrayRef<Expr> row) const {
  size_t skipped = output.sizes.size() - operand.sizes.size();
  Exprs batch;
  for (size_t i = 0; i + 2 < operand.sizes.size(); ++i) {
    Expr size = operand.sizes[i], whole = output.sizes[skipped + i];
    batch.push_back(size.asConstant() == 1
                        ? i32Constant(size.builder(), 0)
                        : row[skipped + i] / (whole.toI32() / size.toI32()));
  }
  return batch;
}

Expr Operands::queryOffset(ArrayRef<Expr> row) const {
  Exprs coordinates = batchIn(query, row);
  coordinates.push_back(row.back());
  return query.offsetOf(coordinates);
}

static Expr rowStride(const Strided &matrices) {
  return matrices.strides[matrices.strides.size() - 2];
}

Expr Operands::keyOffset(Expr position) const {
  return keyHead + position.toIndex() * rowStride(key);
}

Expr Operands::valueOffset(Expr position) const {
  return valueHead + position.toIndex() * rowStride(value);
}
