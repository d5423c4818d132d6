#include "lib/Analysis/RangeEmitter.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

/// The most elements of a table that are scanned for one tile.
static constexpr int64_t kMaxScan = 1 << 16;

static Range convert(Range range, Type type) {
  Expr low = range.low.to(type);
  return {low, range.isPoint() ? low : range.high.to(type)};
}

static Range pointAt(Expr value) {
  return convert({value, value}, getBoundType(value.type()));
}

Value matchIndexFromEnd(Value index) {
  auto choice = index.getDefiningOp<arith::SelectOp>();
  if (!choice)
    return {};
  Value own = choice.getFalseValue();
  auto test = choice.getCondition().getDefiningOp<arith::CmpIOp>();
  auto sum = choice.getTrueValue().getDefiningOp<arith::AddIOp>();
  bool matches = test && sum && sum.getLhs() == own && test.getLhs() == own &&
                 test.getPredicate() == arith::CmpIPredicate::slt &&
                 matchPattern(test.getRhs(), m_Zero()) &&
                 !own.getType().isInteger(1);
  return matches ? own : Value();
}

RangeEmitter::RangeEmitter(Builder &b, RegionValues &values,
                           ArrayRef<Range> rows)
    : b(&b), values(&values) {
  for (auto [row, coordinate] : llvm::zip(rows, values.getCoordinates()))
    remember(coordinate, row);
}

void RangeEmitter::remember(Value value, Range range) {
  found[value] = {convert(range, getBoundType(value.getType())),
                  constant(*b, b->getI1Type(), 1)};
}

RangeEmitter RangeEmitter::withKeys(Expr first, Expr last) const {
  RangeEmitter copy = *this;
  copy.remember(values->getKey(), {first, last});
  return copy;
}

void RangeEmitter::hoist(Value value) {
  for (Operation &op : *value.getParentBlock())
    for (Value result : op.getResults())
      if (!values->usesKey(result))
        find(result);
}

void RangeEmitter::ignore(Value value) {
  found[value] = {everything(*b, value.getType()),
                  constant(*b, b->getI1Type(), 0)};
}

Range RangeEmitter::of(Value value) {
  Type type = value.getType();
  Range range = boundsOf(value);
  return isa<FloatType>(type) || type.isInteger(1)
             ? range
             : convert(range, b->getI64Type());
}

Expr RangeEmitter::isKnown(Value value) { return find(value).isKnown; }

Estimate RangeEmitter::find(Value value) {
  if (!found.contains(value)) {
    Estimate result = compute(value);
    found[value] = {result.orEverything(), result.isKnown};
  }
  return found[value];
}

Estimate RangeEmitter::compute(Value value) {
  Expr yes = constant(*b, b->getI1Type(), 1);
  if (Value capture = values->getCapture(value))
    return {pointAt({*b, capture}), yes};
  Operation *op = value.getDefiningOp();
  if (auto read = dyn_cast<ReadOp>(op))
    return {computeRead(read), yes};
  if (!hasRanges(op))
    return {everything(*b, value.getType()), !yes};
  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return boundsOf(operand); });
  if (llvm::all_of(operands, std::mem_fn(&Range::isPoint)))
    return {computePoint(value), yes};
  if (op->getNumResults() != 1)
    return {everything(*b, value.getType()), !yes};

  // Each arm gets only its side of 0, or their hull would be out of range.
  if (matchIndexFromEnd(value)) {
    Operation *sum = op->getOperand(1).getDefiningOp();
    Range own = operands[2], negative = {min(own.low, -1), min(own.high, -1)};
    operands[1] = estimate(*b, sum, {negative, boundsOf(sum->getOperand(1))})
                      .orEverything();
    operands[2] = {max(own.low, 0), max(own.high, 0)};
  }
  Estimate result = estimate(*b, op, operands);
  return {result.range, values->isAlwaysKnown(value) ? yes : result.isKnown};
}

Range RangeEmitter::computePoint(Value value) {
  Operation *op = value.getDefiningOp();
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return boundsOf(operand).low.to(operand.getType()).value();
  });
  Operation *copy = clone(*b, op, op->getResultTypes(), operands);
  return pointAt(
      {*b, copy->getResult(cast<OpResult>(value).getResultNumber())});
}

static Range elementOf(Builder &b, Value table, ArrayRef<Expr> indices) {
  if (isa<TensorType>(table.getType()))
    return pointAt({b, tensor::ExtractOp::create(b, table, unwrap(indices))});
  return pointAt({b, memref::LoadOp::create(b, table, unwrap(indices))});
}

/// The least and the greatest element in a box of `table`.
static void scan(Value table, ArrayRef<Range> box, Exprs indices, Range &seen) {
  Builder &b = seen.low.builder();
  if (box.empty()) {
    seen = hull(seen, elementOf(b, table, indices));
    return;
  }
  auto descend = [&](Expr index) {
    indices.push_back(index);
    scan(table, box.drop_front(), indices, seen);
  };
  if (box.front().isPoint())
    return descend(box.front().low);
  bool isInnermost =
      llvm::all_of(box.drop_front(), std::mem_fn(&Range::isPoint));
  forLoop(b, box.front().low, box.front().high + 1, 1, seen, [&](Expr index) {
    if (isInnermost || !seen.low.type().isInteger(1))
      return descend(index);
    // Once both values have turned up, the rest cannot tell anything new.
    ifThen(equal(seen.low, seen.high), seen, [&] { descend(index); });
  });
}

Range RangeEmitter::computeRead(ReadOp read) {
  if (values->isDenseBias(read) &&
      !llvm::all_of(read.getIndices(),
                    [&](Value index) { return boundsOf(index).isPoint(); }))
    return everything(*b, read.getType());
  Value table = values->getCapture(read.getTable());
  Expr canScan = constant(*b, b->getI1Type(), 1), count = indexConstant(*b, 1);
  Box box;
  for (auto [dimension, index] : llvm::enumerate(read.getIndices())) {
    Expr size(*b, linalg::createOrFoldDimOp(*b, b->getLoc(), table, dimension));
    Range range = of(index);
    Expr low = clamp(range.low.toIndex(), 0, size - 1);
    box.push_back({low, range.isPoint()
                            ? low
                            : clamp(range.high.toIndex(), 0, size - 1)});
    canScan = canScan & (size > 0);
    if (!range.isPoint())
      count = min(count * (box.back().high - low + 1), kMaxScan + 1);
  }

  bool isPoint = llvm::all_of(box, std::mem_fn(&Range::isPoint));
  Range seen = everything(*b, read.getType());
  ifThen(canScan & (count <= kMaxScan), seen, [&] {
    seen = elementOf(*b, table, llvm::map_to_vector(box, [](Range range) {
      return range.low;
    }));
    if (!isPoint)
      scan(table, box, {}, seen);
  });
  // A table is empty only if no score reads it, and then any value will do.
  return isPoint ? Range{seen.low, seen.low} : seen;
}

} // namespace attn
