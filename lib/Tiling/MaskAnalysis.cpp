#include "lib/Tiling/MaskAnalysis.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

static VisibleKeys shorten(VisibleKeys keys) {
  while (keys.possible.size() > kMaxIntervals) {
    Interval extra = keys.possible.pop_back_val(), &last = keys.possible.back();
    last = {min(last.begin, extra.begin), max(last.end, extra.end)};
  }
  keys.certain.truncate(std::min(keys.certain.size(), kMaxIntervals));
  return keys;
}

static VisibleKeys intersect(const VisibleKeys &lhs, const VisibleKeys &rhs) {
  VisibleKeys keys;
  for (auto list : {&VisibleKeys::possible, &VisibleKeys::certain})
    for (const Interval &x : lhs.*list)
      for (const Interval &y : rhs.*list)
        (keys.*list).push_back({max(x.begin, y.begin), min(x.end, y.end)});
  return shorten(keys);
}

static VisibleKeys unite(VisibleKeys lhs, const VisibleKeys &rhs) {
  lhs.possible.append(rhs.possible);
  lhs.certain.append(rhs.certain);
  return shorten(lhs);
}

static VisibleKeys combine(bool needsBoth, const VisibleKeys &lhs,
                           const VisibleKeys &rhs) {
  return needsBoth ? intersect(lhs, rhs) : unite(lhs, rhs);
}

namespace {

/// The inequality `x ≤ limit` or `x ≥ limit`, without its x. The limit differs
/// from row to row, within a range.
struct Bound {
  bool isUpper;
  Range limit;

  Bound plus(Range term) const {
    return {isUpper, {limit.low + term.low, limit.high + term.high}};
  }
  Bound minus(Range term) const {
    return {isUpper, {limit.low - term.high, limit.high - term.low}};
  }
  /// The bound on −x.
  Bound mirrored() const { return {!isUpper, {-limit.high, -limit.low}}; }
  Bound map(function_ref<Expr(Expr)> rising) const {
    return {isUpper, {rising(limit.low), rising(limit.high)}};
  }
};

using Solution = std::optional<VisibleKeys>;

class Solver {
public:
  Solver(RegionValues &values, ArrayRef<Range> rows, Expr keys)
      : values(values), b(keys.builder()), keys(keys.toI64()),
        zero(this->keys.like(0)),
        ranges(RangeEmitter(b, values, rows).withKeys(zero, this->keys - 1)) {}

  /// The keys where `truth`, or its negation, holds.
  VisibleKeys visit(Value truth, bool negated);

  unsigned solvedTerms = 0, testableTerms = 0;

private:
  VisibleKeys visitLogic(Value truth, bool negated);
  Solution visitTerm(Value truth, bool negated);
  Solution visitComparison(arith::CmpIOp op, bool negated);
  Solution solve(Value x, Bound bound);
  Solution invert(Operation *op, Bound bound);
  Solution invertScaling(Operation *op, Bound bound);
  Solution solveBoth(bool needsBoth, Value x, Bound xBound, Value y,
                     Bound yBound);
  VisibleKeys allIf(Range truth);
  VisibleKeys onlyIf(Expr valid, VisibleKeys solution);
  Range saturate(Value x);
  Expr staysSmall(Value x);

  RegionValues &values;
  Builder &b;
  Expr keys, zero;
  RangeEmitter ranges;
  DenseMap<std::pair<Value, unsigned>, VisibleKeys> known;
};

} // namespace

/// The keys where a condition on the rows alone holds.
VisibleKeys Solver::allIf(Range truth) {
  return {{{zero, select(truth.high, keys, 0)}},
          {{zero, select(truth.low, keys, 0)}}};
}

VisibleKeys Solver::onlyIf(Expr valid, VisibleKeys solution) {
  Interval &first = solution.possible.front();
  first = {select(valid, first.begin, 0), select(valid, first.end, keys)};
  for (Interval &interval : solution.certain)
    interval.end = select(valid, interval.end, 0);
  return solution;
}

/// Whether `x` stays inside 32 bits for all keys, so that solving for the key
/// cannot overflow, and whether an op that is inverted does not wrap around.
Expr Solver::staysSmall(Value x) {
  Expr holds = values.usesKey(x) && !values.isAlwaysKnown(x)
                   ? ranges.isKnown(x)
                   : constant(b, b.getI1Type(), 1);
  if (values.fitsI32(x))
    return holds;
  Range range = ranges.of(x);
  holds = holds & (range.low >= INT32_MIN);
  return holds & (range.high <= INT32_MAX);
}

/// The range of a limit. One beyond 32 bits says no more than one just beyond.
Range Solver::saturate(Value x) {
  constexpr int64_t limit = int64_t{1} << 32;
  Range range = ranges.of(x);
  if (values.fitsI32(x))
    return range;
  return {clamp(range.low, -limit, limit), clamp(range.high, -limit, limit)};
}

Solution Solver::solveBoth(bool needsBoth, Value x, Bound xBound, Value y,
                           Bound yBound) {
  Solution first = solve(x, xBound), second = solve(y, yBound);
  if (!first || !second)
    return std::nullopt;
  return combine(needsBoth, *first, *second);
}

/// A product with a constant, or a quotient by a number that all rows share.
Solution Solver::invertScaling(Operation *op, Bound bound) {
  constexpr int64_t maxFactor = 1 << 30, maxLimit = int64_t{1} << 32;
  Value x = op->getOperand(0), factor = op->getOperand(1);
  if (values.usesKey(factor) || !ranges.of(factor).isPoint())
    return std::nullopt;
  Expr by = ranges.of(factor).low;
  if (isa<arith::MulIOp>(op)) {
    int64_t number = by.asConstant().value_or(0);
    if (number == 0 || number > maxFactor || number < -maxFactor)
      return std::nullopt;
    if (number < 0)
      bound = bound.mirrored();
    by = by.like(std::abs(number));
    return solve(x, bound.map([&](Expr limit) {
      Expr dividend = bound.isUpper ? limit : limit + (by - 1);
      return Expr(b, b.createOrFold<arith::FloorDivSIOp>(dividend, by));
    }));
  }

  bool mayBeNegative = values.getBounds(x).smin().isNegative();
  if (mayBeNegative && isa<arith::DivUIOp>(op))
    return std::nullopt;
  Expr safe = clamp(by, 1, maxFactor);
  Solution solution = solve(x, bound.map([&](Expr limit) {
    Expr multiple = clamp(limit, -maxLimit, maxLimit) * safe, rest = safe - 1;
    if (!mayBeNegative || isa<arith::FloorDivSIOp>(op))
      return bound.isUpper ? multiple + rest : multiple;
    // Rounding towards 0 drops the rest on the side away from 0.
    if (bound.isUpper)
      return multiple + select(limit >= 0, rest, 0);
    return multiple - select(limit <= 0, rest, 0);
  }));
  if (!solution)
    return std::nullopt;
  return onlyIf(equal(safe, by), *solution);
}

/// Moves a bound on the result of `op` to its operands.
Solution Solver::invert(Operation *op, Bound bound) {
  if (op->getNumOperands() == 0 || !hasRanges(op) ||
      !op->getOperand(0).getType().isIntOrIndex() ||
      op->getOperand(0).getType().isInteger(1))
    return std::nullopt;
  Value x = op->getOperands().front(), y = op->getOperands().back();
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op))
    return solve(x, bound);
  if (isa<math::AbsIOp>(op))
    return solveBoth(bound.isUpper, x, bound, x, bound.mirrored());
  if (isa<arith::MaxSIOp, arith::MinSIOp>(op))
    return solveBoth(bound.isUpper == isa<arith::MaxSIOp>(op), x, bound, y,
                     bound);
  if (isa<arith::MulIOp, arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp>(
          op))
    return invertScaling(op, bound);
  if (!isa<arith::AddIOp, arith::SubIOp>(op) ||
      (values.usesKey(x) && values.usesKey(y)))
    return std::nullopt;

  bool adds = isa<arith::AddIOp>(op);
  if (values.usesKey(x))
    return solve(x,
                 adds ? bound.minus(ranges.of(y)) : bound.plus(ranges.of(y)));
  bound = bound.minus(ranges.of(x));
  return solve(y, adds ? bound : bound.mirrored());
}

/// The keys where `x` meets `bound`.
Solution Solver::solve(Value x, Bound bound) {
  auto [low, high] = bound.limit;
  if (x == values.getKey()) {
    auto at = [&](Expr key) { return clamp(key, 0, keys); };
    if (bound.isUpper)
      return VisibleKeys{{{zero, at(high + 1)}}, {{zero, at(low + 1)}}};
    return VisibleKeys{{{at(low), keys}}, {{at(high), keys}}};
  }

  Solution solution;
  if (values.usesKey(x)) {
    solution = invert(x.getDefiningOp(), bound);
  } else {
    Range own = ranges.of(x);
    solution = allIf(bound.isUpper ? Range{own.high <= low, own.low <= high}
                                   : Range{own.low >= high, own.high >= low});
  }
  if (!solution)
    return std::nullopt;
  return onlyIf(staysSmall(x), *solution);
}

Solution Solver::visitComparison(arith::CmpIOp op, bool negated) {
  using enum arith::CmpIPredicate;
  arith::CmpIPredicate predicate = op.getPredicate();
  if (negated)
    predicate = arith::invertPredicate(predicate);
  Value x = op.getLhs(), other = op.getRhs();
  bool isUpper = llvm::is_contained({slt, sle, ult, ule}, predicate);
  if (!values.usesKey(x)) {
    std::swap(x, other);
    isUpper = !isUpper;
  }
  unsigned bits = values.getBounds(x).smin().getBitWidth();
  if (values.usesKey(other) || bits == 1 || bits > 64)
    return std::nullopt;

  Range limit = saturate(other);
  auto bound = [&](bool upper, bool strict) {
    return Bound{upper, limit}.map(
        [&](Expr at) { return strict ? at + (upper ? -1 : 1) : at; });
  };
  if (predicate == eq || predicate == ne) {
    Bound below = bound(true, predicate == ne);
    return solveBoth(predicate == eq, x, below, x,
                     bound(false, predicate == ne));
  }
  Solution solution = solve(
      x, bound(isUpper, llvm::is_contained({slt, sgt, ult, ugt}, predicate)));
  if (!solution || llvm::is_contained({slt, sle, sgt, sge}, predicate))
    return solution;
  return onlyIf(min(ranges.of(x).low, limit.low) >= 0, *solution);
}

Solution Solver::visitTerm(Value truth, bool negated) {
  if (!values.usesKey(truth)) {
    Range range = ranges.of(truth);
    return allIf(negated ? Range{!range.high, !range.low} : range);
  }
  if (auto comparison = truth.getDefiningOp<arith::CmpIOp>())
    return visitComparison(comparison, negated);
  return std::nullopt;
}

VisibleKeys Solver::visitLogic(Value truth, bool negated) {
  Operation *op = truth.getDefiningOp();
  auto operand = [&](unsigned i, bool flipped) {
    return visit(op->getOperand(i), flipped);
  };
  if (isa_and_present<arith::AndIOp, arith::OrIOp>(op)) {
    VisibleKeys first = operand(0, negated);
    return combine(isa<arith::AndIOp>(op) != negated, first,
                   operand(1, negated));
  }
  if (isa_and_present<arith::XOrIOp>(op) &&
      matchPattern(op->getOperand(1), m_One()))
    return operand(0, !negated);

  if (Solution solution = visitTerm(truth, negated)) {
    ++solvedTerms;
    return *solution;
  }
  testableTerms += llvm::none_of(
      op->getOperands(), [&](Value side) { return values.isDenseBias(side); });
  return {{{zero, keys}}, {}};
}

VisibleKeys Solver::visit(Value truth, bool negated) {
  if (!known.contains({truth, negated})) {
    VisibleKeys result = visitLogic(truth, negated);
    known[{truth, negated}] = result;
  }
  return known[{truth, negated}];
}

MaskAnalysis::MaskAnalysis(Region &mask, unsigned rank, ValueRange captures,
                           Streamed streamed)
    : values(mask, /*scoreCount=*/0, rank, captures, streamed),
      visible(mask.front().getTerminator()->getOperand(0)) {
  // A dry run, in a block that is thrown away, finds what can be solved.
  Block scratch;
  Builder b(mask.getLoc(), mask.getContext());
  b.setInsertionPointToStart(&scratch);
  auto any = [&] {
    return Expr(b, scratch.addArgument(b.getIndexType(), b.getLoc()));
  };
  Box rows;
  for (unsigned i = 0; i + 1 < rank; ++i)
    rows.push_back({any(), any()});
  Solver solver(values, rows, any());
  solver.visit(visible, /*negated=*/false);
  solvedTerms = solver.solvedTerms;
  testableTerms = solver.testableTerms;
}

std::optional<MaskAnalysis> MaskAnalysis::of(Region &mask, unsigned rank,
                                             ValueRange captures,
                                             Streamed streamed) {
  if (mask.empty())
    return std::nullopt;
  return MaskAnalysis(mask, rank, captures, streamed);
}

bool MaskAnalysis::uses(unsigned coordinate) {
  return values.uses(visible, values.getCoordinates()[coordinate]);
}

VisibleKeys MaskAnalysis::emitIntervals(ArrayRef<Range> rows, Expr keys) {
  return Solver(values, rows, keys).visit(visible, /*negated=*/false);
}

RangeEmitter MaskAnalysis::prepareTileTests(Builder &b, ArrayRef<Range> rows) {
  RangeEmitter ranges(b, values, rows);
  ranges.hoist(visible);
  return ranges;
}

Range MaskAnalysis::emitTileTest(const RangeEmitter &rows, Expr firstKey,
                                 Expr lastKey) {
  return rows.withKeys(firstKey, lastKey).of(visible);
}

} // namespace attn
