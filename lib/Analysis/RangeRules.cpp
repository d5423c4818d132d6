#include "lib/Analysis/RangeRules.h"

#include "dialect/NumberFormat.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attn {

using Binary = function_ref<Expr(Expr, Expr)>;

template <typename Op>
static Expr apply(Expr lhs, Expr rhs) {
  Builder &b = lhs.builder();
  return {b, b.createOrFold<Op>(lhs.value(), rhs.value())};
}

static unsigned bitsOf(Expr x) { return x.type().getIntOrFloatBitWidth(); }

Type getBoundType(Type type) {
  return type.isIndex() ? IntegerType::get(type.getContext(), 64) : type;
}

Range everything(Builder &b, Type type) {
  type = getBoundType(type);
  auto range = [&](Term low, Term high) {
    return Range{constant(b, type, low), constant(b, type, high)};
  };
  if (isa<FloatType>(type))
    return range(NAN, NAN);
  unsigned bits = std::min(type.getIntOrFloatBitWidth(), 64U);
  return bits == 1 ? range(0, 1)
                   : range(llvm::minIntN(bits), llvm::maxIntN(bits));
}

static Range pick(Expr first, Range lhs, Range rhs) {
  return {select(first, lhs.low, rhs.low), select(first, lhs.high, rhs.high)};
}

Range Estimate::orEverything() const {
  if (isKnown.asConstant() == 1)
    return range;
  return pick(isKnown, range, everything(isKnown.builder(), range.low.type()));
}

static Estimate known(Range range) {
  Builder &b = range.low.builder();
  return {range, constant(b, b.getI1Type(), 1)};
}

static Estimate unknown(Builder &b, Type type) {
  return {everything(b, type), constant(b, b.getI1Type(), 0)};
}

static Estimate provided(Expr condition, Estimate estimate) {
  return {estimate.range, estimate.isKnown & condition};
}

Range hull(Range lhs, Range rhs) {
  if (lhs.low.type().isInteger(1))
    return {lhs.low & rhs.low, lhs.high | rhs.high};
  if (isa<IntegerType>(lhs.low.type()))
    return {min(lhs.low, rhs.low), max(lhs.high, rhs.high)};
  // Unlike min and max, these keep a NaN.
  return {apply<arith::MinimumFOp>(lhs.low, rhs.low),
          apply<arith::MaximumFOp>(lhs.high, rhs.high)};
}

/// For a function that is monotonic in each operand while the other is fixed.
static Range atCorners(Range x, Range y, Binary function) {
  std::optional<Range> seen;
  auto ends = [](Range range) {
    return range.isPoint() ? Exprs{range.low} : Exprs{range.low, range.high};
  };
  for (Expr lhs : ends(x))
    for (Expr rhs : ends(y)) {
      Expr corner = function(lhs, rhs);
      seen = seen ? hull(*seen, {corner, corner}) : Range{corner, corner};
    }
  return *seen;
}

static Expr excludesZero(Range x) {
  Expr isPositive = x.low > 0;
  return isPositive | (x.high < 0);
}

static Expr areNatural(Range x, Range y) { return min(x.low, y.low) >= 0; }

static Range negate(Range truth) { return {!truth.high, !truth.low}; }

static Range both(Range lhs, Range rhs) {
  return {lhs.low & rhs.low, lhs.high & rhs.high};
}

static Range either(Range lhs, Range rhs) {
  return {lhs.low | rhs.low, lhs.high | rhs.high};
}

// No comparison of bounds that are NaN is sure of anything.
static Range isLess(Range lhs, Range rhs) {
  return {lhs.high < rhs.low, !(lhs.low >= rhs.high)};
}

static Range isAtMost(Range lhs, Range rhs) { return negate(isLess(rhs, lhs)); }

static Range isEqual(Range lhs, Range rhs) {
  Range atMost = isAtMost(lhs, rhs);
  return both(atMost, isAtMost(rhs, lhs));
}

/// Signed numbers in the order that those of `x` have as unsigned ones.
static Range inUnsignedOrder(Range x) {
  Range all = everything(x.low.builder(), x.low.type());
  Expr hasOneSign = (x.low ^ x.high) >= 0;
  return pick(hasOneSign, {x.low ^ all.low, x.high ^ all.low}, all);
}

static Range compare(arith::CmpIPredicate predicate, Range x, Range y) {
  using enum arith::CmpIPredicate;
  if (predicate == eq || predicate == ne)
    return predicate == eq ? isEqual(x, y) : negate(isEqual(x, y));
  if (llvm::is_contained({ult, ule, ugt, uge}, predicate)) {
    x = inUnsignedOrder(x);
    y = inUnsignedOrder(y);
  }
  if (llvm::is_contained({sgt, sge, ugt, uge}, predicate))
    std::swap(x, y);
  return llvm::is_contained({slt, sgt, ult, ugt}, predicate) ? isLess(x, y)
                                                             : isAtMost(x, y);
}

/// Without NaN, a predicate and its unordered twin are the same.
static Range compare(arith::CmpFPredicate predicate, Range x, Range y) {
  using enum arith::CmpFPredicate;
  switch (predicate) {
  case OLT:
  case ULT:
    return isLess(x, y);
  case OLE:
  case ULE:
    return isAtMost(x, y);
  case OGT:
  case UGT:
    return isLess(y, x);
  case OGE:
  case UGE:
    return isAtMost(y, x);
  case OEQ:
  case UEQ:
    return isEqual(x, y);
  case ONE:
  case UNE:
    return negate(isEqual(x, y));
  default:
    return everything(x.low.builder(), x.low.builder().getI1Type());
  }
}

static Estimate ofLogic(Builder &b, Operation *op, Range x, Range y) {
  if (isa<arith::AndIOp>(op))
    return known(both(x, y));
  if (isa<arith::OrIOp>(op))
    return known(either(x, y));
  Type type = getBoundType(op->getResult(0).getType());
  if (isa<arith::XOrIOp>(op)) {
    Range any = either(x, y);
    return known(both(any, negate(both(x, y))));
  }
  if (isa<arith::ExtUIOp, arith::IndexCastUIOp, arith::UIToFPOp>(op))
    return known({x.low.to(type), x.high.to(type)});
  return unknown(b, type);
}

/// A sum has wrapped if its sign is that of neither term.
static Estimate ofSum(Range x, Range y) {
  Range sum = {x.low + y.low, x.high + y.high};
  Expr wraps = x.low.like(0);
  for (auto end : {&Range::low, &Range::high}) {
    Expr turned = sum.*end ^ x.*end;
    wraps = wraps | (turned & (sum.*end ^ y.*end));
  }
  return {sum, wraps >= 0};
}

/// x − y = ~(~x + y), and ~ never wraps.
static Estimate ofDifference(Range x, Range y) {
  return {{x.low - y.high, x.high - y.low},
          ofSum({x.high ^ -1, x.low ^ -1}, y).isKnown};
}

static Estimate ofProduct(Range x, Range y) {
  Builder &b = x.low.builder();
  Expr fits = constant(b, b.getI1Type(), 1);
  Range range = atCorners(x, y, [&](Expr lhs, Expr rhs) {
    SmallVector<Value, 2> halves;
    b.createOrFold<arith::MulSIExtendedOp>(halves, lhs.value(), rhs.value());
    Expr product = lhs * rhs;
    Expr sign = apply<arith::ShRSIOp>(product, lhs.like(bitsOf(lhs) - 1));
    fits = fits & equal(Expr(b, halves[1]), sign);
    return product;
  });
  return {range, fits};
}

static Estimate ofMagnitude(Range x) {
  Range all = everything(x.low.builder(), x.low.type());
  Range negated = {-x.high, -x.low};
  return {{max(max(x.low, 0), negated.low), max(x.high, negated.high)},
          x.low > all.low};
}

/// No quotient is larger than its dividend.
static Estimate ofQuotient(Range x, Range y, Binary divide) {
  Estimate size = ofMagnitude(x);
  // Both ends are asked, so that an empty range does not trap either.
  Expr isPositive = min(y.low, y.high) > 0, isNegative = max(y.low, y.high) < 0;
  Expr isSafe = isPositive | (isNegative & size.isKnown);
  Expr low = select(isSafe, y.low, 1);
  Range divisor = {low, y.isPoint() ? low : select(isSafe, y.high, 1)};
  Range exact = atCorners(x, divisor, divide);
  return {pick(isSafe, exact, {-size.range.high, size.range.high}),
          isSafe | size.isKnown};
}

/// A divisor that is negative as a signed number is above the dividend.
static Estimate ofUnsignedQuotient(Range x, Range y, Binary divide) {
  Range range = ofQuotient(x, y, divide).range;
  return {pick(y.low > 0, range, {x.low.like(0), x.high}), x.low >= 0};
}

/// It has the dividend's sign, and rises with it until the quotient changes.
static Range ofRemainder(Range x, Range y) {
  Expr isPositive = y.low > 0, by = max(y.low, 1);
  Expr first = apply<arith::DivSIOp>(x.low, by);
  Expr rises = equal(first, apply<arith::DivSIOp>(x.high, by));
  rises = rises & isPositive;
  rises = rises & equal(y.low, y.high);
  Range loose = {min(x.low, 0), max(x.high, 0)};
  Range below = {max(loose.low, 1 - y.high), min(loose.high, y.high - 1)};
  Expr whole = first * by;
  return pick(rises, {x.low - whole, x.high - whole},
              pick(isPositive, below, loose));
}

static Estimate ofUnsignedRemainder(Range x, Range y) {
  Expr isNatural = x.low >= 0;
  Range range = ofRemainder(x, y);
  return {pick(isNatural, range, {x.low.like(0), y.high - 1}),
          isNatural | (y.low > 0)};
}

static Estimate ofShift(Operation *op, Range x, Range y) {
  int64_t last = bitsOf(x.low) - 1;
  Expr fits = y.low >= 0;
  fits = fits & (y.high <= last);
  Expr low = clamp(y.low, 0, last);
  Range amount = {low, y.isPoint() ? low : clamp(y.high, 0, last)};
  if (!isa<arith::ShLIOp>(op))
    return {atCorners(x, amount, apply<arith::ShRSIOp>),
            isa<arith::ShRUIOp>(op) ? fits & (x.low >= 0) : fits};
  Range range = atCorners(x, amount, [&](Expr value, Expr by) {
    Expr shifted = value << by;
    fits = fits & equal(apply<arith::ShRSIOp>(shifted, by), value);
    return shifted;
  });
  return {range, fits};
}

/// The bits that are set throughout `x`, and those that may be somewhere. The
/// numbers of a range agree above the first bit in which its ends differ.
static Range bitsSetIn(Range x) {
  Expr varying = x.low ^ x.high;
  for (unsigned by = 1; by < bitsOf(x.low); by *= 2)
    varying = varying | (varying >> by);
  return {x.low & (varying ^ -1), x.low | varying};
}

static Estimate ofBitwise(Operation *op, Range x, Range y) {
  x = bitsSetIn(x);
  y = bitsSetIn(y);
  Range all = both(x, y), any = either(x, y);
  Range bits = isa<arith::AndIOp>(op) ? all : any;
  if (isa<arith::XOrIOp>(op))
    bits = both(any, {all.high ^ -1, all.low ^ -1});
  return {bits, (bits.low ^ bits.high) >= 0};
}

static Estimate ofCast(Range x, Type type, bool isSigned) {
  Range cast = {x.low.to(type), x.high.to(type)};
  unsigned from = bitsOf(x.low);
  if (bitsOf(cast.low) < from) {
    Expr fits = equal(cast.low.to(x.low.type()), x.low);
    return {cast, fits & equal(cast.high.to(x.low.type()), x.high)};
  }
  if (isSigned || bitsOf(cast.low) == from)
    return known(cast);
  Expr isNatural = x.low >= 0;
  return known(pick(isNatural, cast,
                    {cast.low.like(0),
                     constant(x.low.builder(), type, llvm::maxUIntN(from))}));
}

static Estimate ofIntegers(Builder &b, Operation *op, Range x, Range y) {
  using namespace arith;
  Type type = getBoundType(op->getResult(0).getType());
  auto signedly = [&](Binary divide) { return ofQuotient(x, y, divide); };
  auto atEnds = [&](Binary rising) {
    return known({rising(x.low, y.low), rising(x.high, y.high)});
  };
  auto converted = [&] { return known({x.low.to(type), x.high.to(type)}); };
  return TypeSwitch<Operation *, Estimate>(op)
      .Case(
          [&](CmpIOp cmp) { return known(compare(cmp.getPredicate(), x, y)); })
      .Case([&](AddIOp) { return ofSum(x, y); })
      .Case([&](SubIOp) { return ofDifference(x, y); })
      .Case([&](MulIOp) { return ofProduct(x, y); })
      .Case([&](DivSIOp) { return signedly(apply<DivSIOp>); })
      .Case([&](FloorDivSIOp) { return signedly(apply<FloorDivSIOp>); })
      .Case([&](CeilDivSIOp) { return signedly(apply<CeilDivSIOp>); })
      .Case([&](DivUIOp) { return ofUnsignedQuotient(x, y, apply<DivSIOp>); })
      .Case([&](CeilDivUIOp) {
        return ofUnsignedQuotient(x, y, apply<CeilDivSIOp>);
      })
      .Case([&](RemSIOp) { return known(ofRemainder(x, y)); })
      .Case([&](RemUIOp) { return ofUnsignedRemainder(x, y); })
      .Case<ShLIOp, ShRSIOp, ShRUIOp>([&](auto) { return ofShift(op, x, y); })
      .Case<AndIOp, OrIOp, XOrIOp>([&](auto) { return ofBitwise(op, x, y); })
      .Case([&](MinSIOp) { return atEnds(apply<MinSIOp>); })
      .Case([&](MaxSIOp) { return atEnds(apply<MaxSIOp>); })
      .Case<MinUIOp, MaxUIOp>([&](auto) {
        Estimate extreme =
            atEnds(isa<MinUIOp>(op) ? apply<MinSIOp> : apply<MaxSIOp>);
        return provided(areNatural(x, y), extreme);
      })
      .Case([&](math::AbsIOp) { return ofMagnitude(x); })
      .Case<IndexCastOp, ExtSIOp, TruncIOp, IndexCastUIOp, ExtUIOp>([&](auto) {
        return type.isInteger(1)
                   ? unknown(b, type)
                   : ofCast(x, type, !isa<IndexCastUIOp, ExtUIOp>(op));
      })
      .Case([&](SIToFPOp) { return converted(); })
      .Case([&](UIToFPOp) {
        Estimate floats = converted();
        return provided(x.low >= 0, floats);
      })
      .Default([&](Operation *) { return unknown(b, type); });
}

static Expr isFinite(Range x) {
  Expr isAbove = x.low > -INFINITY;
  return isAbove & (x.high < INFINITY);
}

/// Makes room for the error of a function, whose vector and scalar forms
/// differ.
static Range loosen(Range x) {
  constexpr double error = 0x1p-16, tiny = 0x1p-125, huge = 0x1p127;
  auto scaled = [](Expr end, double by) {
    return end * select(end > 0, end.like(1 + by), 1 - by);
  };
  Expr low = scaled(x.low, -error) - tiny;
  return {select(low > huge, huge, low), scaled(x.high, error) + tiny};
}

static Estimate ofTruncation(Range x, Type type, bool isSigned) {
  double limit = std::ldexp(1, type.getIntOrFloatBitWidth() - 1);
  Expr fits = x.low > (isSigned ? -limit : -1);
  fits = fits & (x.high < limit);
  Range safe = pick(fits, x, {x.low.like(0), x.low.like(0)});
  return {{safe.low.to(type), safe.high.to(type)}, fits};
}

/// Rounding is monotonic. A NaN at a corner makes both bounds NaN, so a rule
/// has only to rule out those between the corners.
static Estimate ofFloats(Builder &b, Operation *op, Range x, Range y) {
  using namespace arith;
  Type type = op->getResult(0).getType();
  auto evaluate = [&](Expr lhs, Expr rhs) {
    SmallVector<Value> operands = {lhs, rhs};
    operands.truncate(op->getNumOperands());
    return Expr(b, clone(b, op, type, operands)->getResult(0));
  };
  auto monotonic = [&] {
    return known(atCorners(
        x, op->getNumOperands() == 1 ? Range{x.low, x.low} : y, evaluate));
  };
  return TypeSwitch<Operation *, Estimate>(op)
      .Case(
          [&](CmpFOp cmp) { return known(compare(cmp.getPredicate(), x, y)); })
      .Case<AddFOp, SubFOp, NegFOp, ExtFOp, TruncFOp, MinimumFOp, MaximumFOp,
            math::FloorOp, math::CeilOp, math::TruncOp, math::RoundOp,
            math::RoundEvenOp, math::SqrtOp>([&](auto) { return monotonic(); })
      .Case(
          [&](MinNumFOp) { return known(atCorners(x, y, apply<MinimumFOp>)); })
      .Case(
          [&](MaxNumFOp) { return known(atCorners(x, y, apply<MaximumFOp>)); })
      .Case([&](MulFOp) {
        Estimate product = monotonic();
        for (auto [own, other] : {std::pair(x, y), {y, x}}) {
          Expr isHarmless = isFinite(own);
          product = provided(isHarmless | excludesZero(other), product);
        }
        return product;
      })
      .Case([&](DivFOp) {
        Estimate quotient = monotonic();
        return provided(excludesZero(y), quotient);
      })
      .Case([&](math::AbsFOp) {
        Range ends = monotonic().range;
        Expr isAbove = x.high > 0;
        return known({select(isAbove & (x.low < 0), 0, ends.low), ends.high});
      })
      .Case<math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op, math::Log1pOp,
            math::TanhOp>([&](auto) {
        return type.isF32() || type.isF64() ? known(loosen(monotonic().range))
                                            : unknown(b, type);
      })
      .Case<FPToSIOp, FPToUIOp>([&](auto) {
        return type.isInteger(1) ? unknown(b, type)
                                 : ofTruncation(x, type, isa<FPToSIOp>(op));
      })
      .Default([&](Operation *) { return unknown(b, type); });
}

bool hasRanges(Operation *op) {
  // The rules need infinities, which an fp8 may lack.
  auto isNarrow = [](Type type) {
    return type.isIndex() ||
           (type.isIntOrFloat() && type.getIntOrFloatBitWidth() <= 64 &&
            !isFloat8(type));
  };
  return op->getNumRegions() == 0 &&
         llvm::all_of(op->getOperandTypes(), isNarrow) &&
         llvm::all_of(op->getResultTypes(), isNarrow);
}

Estimate estimate(Builder &b, Operation *op, ArrayRef<Range> operands) {
  if (operands.empty())
    return unknown(b, op->getResult(0).getType());
  Range x = operands.front(), y = operands.back();
  if (isa<arith::SelectOp>(op)) {
    Range sure = pick(x.low, operands[1], y);
    return known(hull(sure, pick(x.high, operands[1], y)));
  }
  if (x.low.type().isInteger(1))
    return ofLogic(b, op, x, y);
  return isa<FloatType>(x.low.type()) ? ofFloats(b, op, x, y)
                                      : ofIntegers(b, op, x, y);
}

} // namespace attn
