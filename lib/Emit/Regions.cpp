#include "lib/Emit/Regions.h"

#include "lib/Emit/Strided.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace attn {
namespace {

VectorType findVectorType(ArrayRef<Expr> values) {
  for (Expr value : values)
    if (auto vector = dyn_cast<VectorType>(value.type()))
      return vector;
  return {};
}

Exprs operandsOf(Builder &b, Operation &op, const IRMapping &mapping) {
  return llvm::map_to_vector<4>(op.getOperands(), [&](Value operand) {
    return Expr(b, mapping.lookupOrDefault(operand));
  });
}

void inlineOp(Builder &b, Operation &op, IRMapping &mapping,
              TableReader reader) {
  Exprs operands = operandsOf(b, op, mapping);
  if (auto read = dyn_cast<ReadOp>(op)) {
    Expr element = reader(read, operands[0], ArrayRef(operands).drop_front());
    mapping.map(read.getResult(), element.value());
    return;
  }
  Operation *clone = b.clone(op, mapping);
  if (VectorType lanes = findVectorType(operands)) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(clone);
    for (auto [position, operand] : llvm::enumerate(operands))
      clone->setOperand(position, operand.shapedAs(lanes));
    for (Value result : clone->getResults())
      result.setType(lanes.clone(result.getType()));
  }
}

/// Clones the region's ops at the insertion point; returns what it yields.
Exprs inlineRegion(Builder &b, Region &region, ValueRange arguments,
                   TableReader reader) {
  IRMapping mapping;
  mapping.map(region.getArguments(), arguments);
  for (Operation &op : region.front().without_terminator())
    inlineOp(b, op, mapping, reader);
  return operandsOf(b, *region.front().getTerminator(), mapping);
}

template <typename Op>
Expr inlineScalarRegion(Op op, Region &region, SmallVector<Value> leading,
                        ArrayRef<Expr> row, Expr key, TableReader reader) {
  llvm::append_range(leading, row);
  leading.push_back(key);
  llvm::append_range(leading, op.getCaptures());
  return inlineRegion(key.builder(), region, leading, reader).front();
}

} // namespace

Expr inlineValue(Builder &b, Region &region, Value value, IRMapping &values,
                 TableReader reader) {
  DenseSet<Value> needed = {value};
  SmallVector<Operation *> ops;
  auto isMissing = [&](Value result) {
    return needed.contains(result) && !values.contains(result);
  };
  for (Operation &op : llvm::reverse(region.front()))
    if (llvm::any_of(op.getResults(), isMissing)) {
      ops.push_back(&op);
      needed.insert_range(op.getOperands());
    }
  for (Operation *op : llvm::reverse(ops))
    inlineOp(b, *op, values, reader);
  return {b, values.lookupOrDefault(value)};
}

KeyTile inlineKeys(PartialOp op, Expr step) {
  Value argument = step.to(op.getKeys().getArgument(0).getType());
  Exprs tile = inlineRegion(step.builder(), op.getKeys(), argument, readTable);
  return {tile[0].toI32(), tile[1].toI32(), tile[2]};
}

Expr readTable(ReadOp read, Expr table, ArrayRef<Expr> indices) {
  Builder &b = table.builder();
  Strided memory(b, table);
  Exprs clamped;
  for (auto [index, size] : llvm::zip(indices, memory.sizes))
    clamped.push_back(
        clamp(index, 0, size.to(getElementTypeOrSelf(index.type())) - 1));

  VectorType lanes = findVectorType(clamped);
  if (!lanes) {
    for (Expr &index : clamped)
      index = index.toIndex();
    return {b, memref::LoadOp::create(b, table.value(), unwrap(clamped))};
  }
  // A gather would read a vector of i1 as packed bits, so go lane by lane.
  Expr offsets = memory.offsetOf(clamped);
  Value flat = memory.flat();
  SmallVector<Value> elements;
  for (int64_t lane = 0; lane < lanes.getNumElements(); ++lane) {
    Value offset = vector::ExtractOp::create(b, offsets.value(), lane);
    elements.push_back(memref::LoadOp::create(b, flat, offset));
  }
  return {b, vector::FromElementsOp::create(b, lanes.clone(read.getType()),
                                            elements)};
}

Expr inlineScore(PartialOp op, Expr score, ArrayRef<Expr> row, Expr key,
                 TableReader reader) {
  if (op.getScore().empty())
    return score;
  return inlineScalarRegion(op, op.getScore(), {score}, row, key, reader);
}

Expr inlineEpilogue(ProductOp op, unsigned output, Expr sum, ArrayRef<Expr> row,
                    Expr column, TableReader reader) {
  Region &region = op.getEpilogues()[output];
  if (region.empty())
    return sum;
  return inlineScalarRegion(op, region, {sum}, row, column, reader);
}

Expr inlineMask(PartialOp op, ArrayRef<Expr> row, Expr key,
                TableReader reader) {
  if (op.getMask().empty())
    return constant(key.builder(), key.builder().getI1Type(), 1);
  return inlineScalarRegion(op, op.getMask(), {}, row, key, reader);
}

Expr inlineDecay(Region &decay, ValueRange captures, ArrayRef<Expr> batch,
                 Expr age, TableReader reader) {
  SmallVector<Value> arguments = unwrap(batch);
  arguments.push_back(age.toIndex());
  llvm::append_range(arguments, captures);
  IRMapping values;
  values.map(decay.getArguments(), arguments);
  return inlineValue(age.builder(), decay, decay.front().back().getOperand(0),
                     values, reader);
}

} // namespace attn
