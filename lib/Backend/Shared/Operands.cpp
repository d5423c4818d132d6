#include "lib/Backend/Shared/Operands.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace attn;

/// As an index. A coordinate has no sign to extend, which makes a GPU's 64-bit
/// products cheaper.
static Expr widen(Expr coordinate) {
  if (!coordinate.type().isInteger())
    return coordinate.toIndex();
  attn::Builder &b = coordinate.builder();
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
    sum = sum + widen(coordinate) * stride;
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

Expr attn::rotationOffset(const Strided &table, ArrayRef<Expr> row) {
  Exprs at;
  for (auto [size, coordinate] :
       llvm::zip(ArrayRef(table.sizes).drop_back(3), row))
    at.push_back(size.asConstant() == 1 ? size.like(0) : coordinate);
  at.push_back(row.back());
  return table.offsetOf(at);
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

Operands::Operands(Builder &b, PartialOp op, ArrayRef<Expr> first)
    : query(b, op.getQuery()), key(b, op.getKey()), value(b, op.getValue()),
      output(b, op.getOutput()), pageTable(op.getPageTable()),
      queries(Expr(b, op.getQueries()).toI32()), hasHeads(op.getHeads()) {
  for (Expr coordinate : first)
    origin.push_back(coordinate.toI32());
  rows = hasHeads ? queries * Expr(b, op.getHeads()).toI32() : queries;
  keyHead = headOffset(key);
  valueHead = headOffset(value);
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

Expr Operands::coordinateIn(const Strided &operand, size_t dimension,
                            ArrayRef<Expr> row) const {
  size_t inOutput = output.sizes.size() - operand.sizes.size() + dimension;
  Expr size = operand.sizes[dimension];
  if (size.asConstant() == 1)
    return i32Constant(size.builder(), 0);
  return row[inOutput] / (output.sizes[inOutput].toI32() / size.toI32());
}

Exprs Operands::batchIn(const Strided &operand, ArrayRef<Expr> row) const {
  Exprs batch;
  for (size_t i = 0; i + 2 < operand.sizes.size(); ++i)
    batch.push_back(coordinateIn(operand, i, row));
  return batch;
}

Expr Operands::queryOffset(ArrayRef<Expr> row) const {
  Exprs coordinates = batchIn(query, row);
  coordinates.push_back(row.back());
  return query.offsetOf(coordinates);
}

Expr Operands::headOffset(const Strided &operand) const {
  if (!pageTable)
    return operand.offsetOf(batchIn(operand, origin));
  return operand.offsetOf({queries.like(0), coordinateIn(operand, 1, origin)});
}

Expr Operands::offsetInHead(const Strided &operand, Expr position) const {
  Expr rowStride = operand.strides[operand.strides.size() - 2];
  if (!pageTable)
    return widen(position) * rowStride;
  Builder &b = position.builder();
  Expr key = position.toI32(), pageSize = operand.sizes[2].toI32();
  Expr batch = origin[origin.size() - 3];
  Expr entry(
      b, memref::LoadOp::create(b, pageTable,
                                unwrap({widen(batch), widen(key / pageSize)})));
  Expr page = clamp(entry, 0, operand.sizes[0].toI32() - 1);
  return widen(page) * operand.strides[0] + widen(key % pageSize) * rowStride;
}

Expr Operands::keyOffset(Expr position) const {
  return keyHead + offsetInHead(key, position);
}

Expr Operands::valueOffset(Expr position) const {
  return valueHead + offsetInHead(value, position);
}

Expr Operands::evenlySpacedKeys(Expr position) const {
  Expr rowsOfMatrix = key.sizes[key.sizes.size() - 2].toI32();
  return rowsOfMatrix - (pageTable ? position % rowsOfMatrix : position);
}
