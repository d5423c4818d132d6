#include "lib/Analysis/RangeEmitter.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attn {

/// The most elements of a table that are scanned for one tile.
static constexpr int64_t kMaxScan = 1 << 16;

static bool isNumericInteger(Type type) {
  return type.isIntOrIndex() && !type.isInteger(1);
}

static unsigned bitsOf(Type type) {
  return ConstantIntRanges::getStorageBitwidth(type);
}

static Range pointAt(Expr value) {
  if (isNumericInteger(value.type()))
    value = value.toI64();
  return {value, value};
}

static Range hull(Range lhs, Range rhs) {
  Builder &b = lhs.low.builder();
  if (lhs.low.type().isInteger(1))
    return {lhs.low & rhs.low, lhs.high | rhs.high};
  if (isa<IntegerType>(lhs.low.type()))
    return {min(lhs.low, rhs.low), max(lhs.high, rhs.high)};
  // Unlike min and max, these keep a NaN.
  return {{b, arith::MinimumFOp::create(b, lhs.low, rhs.low)},
          {b, arith::MaximumFOp::create(b, lhs.high, rhs.high)}};
}

static Range negate(Range truth) { return {!truth.high, !truth.low}; }

static Range isLess(Range lhs, Range rhs) {
  return {lhs.high < rhs.low, !(lhs.low >= rhs.high)};
}

static Range isAtMost(Range lhs, Range rhs) {
  return {lhs.high <= rhs.low, !(lhs.low > rhs.high)};
}

static Range both(Range lhs, Range rhs) {
  return {lhs.low & rhs.low, lhs.high & rhs.high};
}

static Range isEqual(Range lhs, Range rhs) {
  Range atMost = isAtMost(lhs, rhs);
  return both(atMost, isAtMost(rhs, lhs));
}

RangeEmitter::RangeEmitter(Builder &b, RegionValues &values,
                           ArrayRef<Range> rows)
    : b(&b), values(&values) {
  for (auto [row, coordinate] : llvm::zip(rows, values.getCoordinates()))
    known[coordinate] = row.isPoint()
                            ? pointAt(row.low)
                            : Range{row.low.toI64(), row.high.toI64()};
}

RangeEmitter RangeEmitter::withKeys(Expr first, Expr last) const {
  RangeEmitter copy = *this;
  copy.known[values->getKey()] = first.value() == last.value()
                                     ? pointAt(first)
                                     : Range{first.toI64(), last.toI64()};
  return copy;
}

void RangeEmitter::hoist(Value value) {
  for (Operation &op : *value.getParentBlock())
    for (Value result : op.getResults())
      if (!values->usesKey(result))
        of(result);
}

Range RangeEmitter::of(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  Range range = compute(value);
  return known[value] = range;
}

Range RangeEmitter::compute(Value value) {
  if (Value capture = values->getCapture(value))
    return pointAt({*b, capture});
  Operation *op = value.getDefiningOp();
  auto fitsRange = [](Type type) {
    return !isa<IntegerType>(type) || bitsOf(type) <= 64;
  };
  if (!llvm::all_of(op->getOperandTypes(), fitsRange) ||
      !fitsRange(value.getType()))
    return unknown(value.getType());
  if (auto read = dyn_cast<ReadOp>(op))
    return computeRead(read);
  if (llvm::all_of(op->getOperands(), [&](Value x) { return of(x).isPoint(); }))
    return computePoint(value);
  if (auto choice = dyn_cast<arith::SelectOp>(op))
    return choose(choice);
  if (isa<FloatType>(value.getType()))
    return computeFloat(op);
  return value.getType().isInteger(1) ? computeBoolean(op) : computeInteger(op);
}

Range RangeEmitter::computePoint(Value value) {
  Operation *op = value.getDefiningOp();
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return of(operand).low.to(operand.getType()).value();
  });
  Operation *copy = clone(*b, op, op->getResultTypes(), operands);
  return pointAt(
      {*b, copy->getResult(cast<OpResult>(value).getResultNumber())});
}

Range RangeEmitter::unknown(Type type) {
  auto range = [&](Type bound, Term low, Term high) {
    return Range{constant(*b, bound, low), constant(*b, bound, high)};
  };
  if (isa<FloatType>(type))
    return range(type, NAN, NAN);
  if (type.isInteger(1))
    return range(type, 0, 1);
  unsigned bits = std::min(bitsOf(type), 64U);
  return range(b->getI64Type(), llvm::minIntN(bits), llvm::maxIntN(bits));
}

Range RangeEmitter::unless(Expr valid, Range range, Type type) {
  Range any = unknown(type);
  return {select(valid, range.low, any.low),
          select(valid, range.high, any.high)};
}

/// Whether `value` is between two numbers; a constant if that is known already.
Expr RangeEmitter::isWithin(Value value, int64_t lowest, int64_t highest) {
  ConstantIntRanges bounds = values->getBounds(value);
  Expr within = constant(*b, b->getI1Type(), 1);
  if (bounds.smin().slt(lowest))
    within = within & (of(value).low >= lowest);
  if (bounds.smax().sgt(highest))
    within = within & (of(value).high <= highest);
  return within;
}

/// `range` if it is `valid` and did not wrap around in the type of `result`.
Range RangeEmitter::fitted(Expr valid, Range range, Value result) {
  unsigned bits = bitsOf(result.getType());
  if (bits < 64) {
    valid = valid & (range.low >= llvm::minIntN(bits));
    valid = valid & (range.high <= llvm::maxIntN(bits));
  }
  return unless(valid, range, result.getType());
}

/// The least and the greatest element in a box of `table`.
static void scan(Value table, ArrayRef<Range> box, Exprs indices, Range &seen) {
  Builder &b = seen.low.builder();
  if (box.empty()) {
    Expr element(b, memref::LoadOp::create(b, table, unwrap(indices)));
    seen = hull(seen, pointAt(element));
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
  if (values->isDenseBias(read))
    return unknown(read.getType());
  Value table = values->getCapture(read.getTable());
  Expr canScan = constant(*b, b->getI1Type(), 1), count = indexConstant(*b, 1);
  Box box;
  for (auto [dimension, index] : llvm::enumerate(read.getIndices())) {
    Expr size(*b, b->createOrFold<memref::DimOp>(table, dimension));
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
  Range seen = unknown(read.getType());
  ifThen(canScan & (count <= kMaxScan), seen, [&] {
    auto corner = llvm::map_to_vector(
        box, [](const Range &range) { return range.low.value(); });
    seen = pointAt({*b, memref::LoadOp::create(*b, table, corner)});
    if (!isPoint)
      scan(table, box, {}, seen);
  });
  // A table is empty only if no score reads it, and then any value will do.
  return isPoint ? Range{seen.low, seen.low} : seen;
}

Range RangeEmitter::choose(arith::SelectOp op) {
  Range condition = of(op.getCondition());
  Range ifTrue = of(op.getTrueValue()), ifFalse = of(op.getFalseValue());
  auto pick = [](Expr first, Range lhs, Range rhs) {
    return Range{select(first, lhs.low, rhs.low),
                 select(first, lhs.high, rhs.high)};
  };
  Range sure = pick(condition.low, ifTrue, ifFalse);
  return hull(sure, pick(condition.high, ifTrue, ifFalse));
}

Range RangeEmitter::compare(arith::CmpIOp op) {
  using enum arith::CmpIPredicate;
  if (op.getLhs().getType().isInteger(1))
    return unknown(op.getType());
  Range lhs = of(op.getLhs()), rhs = of(op.getRhs());
  arith::CmpIPredicate predicate = op.getPredicate();
  if (predicate == eq || predicate == ne)
    return predicate == eq ? isEqual(lhs, rhs) : negate(isEqual(lhs, rhs));

  if (llvm::is_contained({sgt, sge, ugt, uge}, predicate))
    std::swap(lhs, rhs);
  Range truth = llvm::is_contained({slt, sgt, ult, ugt}, predicate)
                    ? isLess(lhs, rhs)
                    : isAtMost(lhs, rhs);
  if (llvm::is_contained({slt, sle, sgt, sge}, predicate))
    return truth;
  return unless(min(lhs.low, rhs.low) >= 0, truth, op.getType());
}

/// Without NaN, a predicate and its unordered twin are the same. With it, the
/// bounds are NaN too, and no comparison of them is sure of anything.
Range RangeEmitter::compare(arith::CmpFOp op) {
  using enum arith::CmpFPredicate;
  Range lhs = of(op.getLhs()), rhs = of(op.getRhs());
  switch (op.getPredicate()) {
  case OLT:
  case ULT:
    return isLess(lhs, rhs);
  case OLE:
  case ULE:
    return isAtMost(lhs, rhs);
  case OGT:
  case UGT:
    return isLess(rhs, lhs);
  case OGE:
  case UGE:
    return isAtMost(rhs, lhs);
  case OEQ:
  case UEQ:
    return isEqual(lhs, rhs);
  case ONE:
  case UNE:
    return negate(isEqual(lhs, rhs));
  default:
    return unknown(op.getType());
  }
}

Range RangeEmitter::computeBoolean(Operation *op) {
  if (auto integers = dyn_cast<arith::CmpIOp>(op))
    return compare(integers);
  if (auto floats = dyn_cast<arith::CmpFOp>(op))
    return compare(floats);
  if (!isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return unknown(b->getI1Type());

  Range lhs = of(op->getOperand(0)), rhs = of(op->getOperand(1));
  Range all = both(lhs, rhs), any = {lhs.low | rhs.low, lhs.high | rhs.high};
  if (isa<arith::XOrIOp>(op))
    return both(any, negate(all));
  return isa<arith::AndIOp>(op) ? all : any;
}

/// A sum, difference or product, of operands too small to overflow an i64.
Range RangeEmitter::computeSum(Operation *op) {
  Range lhs = of(op->getOperand(0)), rhs = of(op->getOperand(1));
  int64_t limit = int64_t{1} << (isa<arith::MulIOp>(op) ? 31 : 61);
  Expr valid = isWithin(op->getOperand(0), -limit, limit);
  valid = valid & isWithin(op->getOperand(1), -limit, limit);

  Range result;
  if (isa<arith::AddIOp>(op)) {
    result = {lhs.low + rhs.low, lhs.high + rhs.high};
  } else if (isa<arith::SubIOp>(op)) {
    result = {lhs.low - rhs.high, lhs.high - rhs.low};
  } else {
    result = pointAt(lhs.low * rhs.low);
    for (Expr corner :
         {lhs.low * rhs.high, lhs.high * rhs.low, lhs.high * rhs.high})
      result = hull(result, pointAt(corner));
  }
  return fitted(valid, result, op->getResult(0));
}

/// A quotient or remainder, of a number that is not negative by a positive one.
Range RangeEmitter::computeDivision(Operation *op) {
  Type type = op->getResult(0).getType();
  Range dividend = of(op->getOperand(0)), divisor = of(op->getOperand(1));
  if (!divisor.isPoint())
    return unknown(type);
  Expr valid = isWithin(op->getOperand(0), 0, INT64_MAX), by;
  if (isa<arith::ShRSIOp, arith::ShRUIOp>(op)) {
    valid = valid & isWithin(op->getOperand(1), 0, 62);
    by = 1 << clamp(divisor.low, 0, 62);
  } else {
    valid = valid & isWithin(op->getOperand(1), 1, INT64_MAX);
    by = max(divisor.low, 1);
  }
  Range quotient = {dividend.low / by, dividend.high / by};
  if (!isa<arith::RemSIOp, arith::RemUIOp>(op))
    return unless(valid, quotient, type);
  Expr wraps = notEqual(quotient.low, quotient.high);
  Expr low = select(wraps, 0, dividend.low % by), last = by - 1;
  return unless(valid, {low, select(wraps, last, dividend.high % by)}, type);
}

Range RangeEmitter::computeInteger(Operation *op) {
  Value first = op->getOperand(0), result = op->getResult(0);
  Type type = result.getType();
  if (isa<arith::ExtUIOp>(op) && first.getType().isInteger(1))
    return {of(first).low.toI64(), of(first).high.toI64()};
  if (!isNumericInteger(first.getType()))
    return unknown(type);

  Range x = of(first), y = of(op->getOperands().back());
  return TypeSwitch<Operation *, Range>(op)
      .Case<arith::AddIOp, arith::SubIOp, arith::MulIOp>(
          [&](auto) { return computeSum(op); })
      .Case<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp, arith::RemSIOp,
            arith::RemUIOp, arith::ShRSIOp, arith::ShRUIOp>(
          [&](auto) { return computeDivision(op); })
      .Case([&](arith::MinSIOp) {
        return Range{min(x.low, y.low), min(x.high, y.high)};
      })
      .Case([&](arith::MaxSIOp) {
        return Range{max(x.low, y.low), max(x.high, y.high)};
      })
      .Case([&](math::AbsIOp) {
        Range size = {max(max(x.low, 0), -x.high), max(x.high, -x.low)};
        return fitted(isWithin(first, -INT64_MAX, INT64_MAX), size, result);
      })
      .Case<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>([&](auto) {
        return fitted(constant(*b, b->getI1Type(), 1), x, result);
      })
      .Case<arith::IndexCastUIOp, arith::ExtUIOp>([&](auto) {
        return fitted(isWithin(first, 0, INT64_MAX), x, result);
      })
      .Default([&](Operation *) { return unknown(type); });
}

/// Only monotonic functions of one operand that make no NaN of their own.
Range RangeEmitter::computeFloat(Operation *op) {
  Type type = op->getResult(0).getType();
  auto isOrdinary = [](Value operand) {
    APFloat number(0.0);
    return matchPattern(operand, m_ConstantFloat(&number)) &&
           number.isFiniteNonZero();
  };
  bool isMonotonic =
      isa<arith::ExtFOp, arith::TruncFOp, arith::NegFOp, arith::SIToFPOp>(op) ||
      (isa<arith::UIToFPOp>(op) && op->getOperand(0).getType().isInteger(1)) ||
      (isa<arith::AddFOp, arith::SubFOp, arith::MulFOp>(op) &&
       llvm::any_of(op->getOperands(), isOrdinary));
  if (!isMonotonic)
    return unknown(type);

  auto at = [&](Expr Range::*end) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return (of(operand).*end).to(operand.getType()).value();
    });
    return pointAt({*b, clone(*b, op, type, operands)->getResult(0)});
  };
  Range first = at(&Range::low);
  return hull(first, at(&Range::high));
}

} // namespace attn
