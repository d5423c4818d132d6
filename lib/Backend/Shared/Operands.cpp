#include "lib/Backend/Shared/Operands.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace attn;

Expr attn::rotationOffset(const Strided &table, ArrayRef<Expr> row) {
  Exprs at;
  for (auto [size, coordinate] :
       llvm::zip(ArrayRef(table.sizes).drop_back(3), row))
    at.push_back(size.asConstant() == 1 ? size.like(0) : coordinate);
  at.push_back(row.back());
  return table.offsetOf(at);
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

Expr Operands::pageOf(const Strided &operand, Expr position) const {
  Builder &b = position.builder();
  Expr key = position.toI32(), pageSize = operand.sizes[2].toI32();
  Expr batch = origin[origin.size() - 3];
  Expr entry(b,
             memref::LoadOp::create(b, pageTable,
                                    unwrap({widenCoordinate(batch),
                                            widenCoordinate(key / pageSize)})));
  return clamp(entry, 0, operand.sizes[0].toI32() - 1);
}

Expr Operands::offsetInHead(const Strided &operand, Expr position) const {
  Expr rowStride = operand.rowStride();
  if (!pageTable)
    return widenCoordinate(position) * rowStride;
  Expr page = pageOf(operand, position);
  Expr row = position.toI32() % operand.sizes[2].toI32();
  return widenCoordinate(page) * operand.strides[0] +
         widenCoordinate(row) * rowStride;
}

Expr Operands::keyOffset(Expr position) const {
  return keyHead + offsetInHead(key, position);
}

Expr Operands::valueOffset(Expr position) const {
  return valueHead + offsetInHead(value, position);
}

Expr Operands::evenlySpacedKeys(Expr position) const {
  Expr rowsOfMatrix = key.rows().toI32();
  return rowsOfMatrix - (pageTable ? position % rowsOfMatrix : position);
}
