// No weight function is known by name. Each condition is tried both ways, and
// the region is evaluated on intervals: sigmoid(−inf) and max(−eˣ, 0) are 0
// whatever else is true.
//
// Masks select, so what is unknown counts as finite where it meets an infinity
// in a sum, or a zero in a product.

#include "lib/Fusion/PeelZeros.h"

#include "lib/Analysis/RegionValues.h"
#include "lib/Fusion/ScalarRegions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attn {
namespace {

/// A boolean is 0 or 1.
struct Span {
  double low = -INFINITY, high = INFINITY;

  bool is(double number) const { return low == number && high == number; }
  bool isPoint() const { return low == high; }
  bool isInfinity() const { return isPoint() && std::isinf(low); }
  Span operator-() const { return {-high, -low}; }
};

} // namespace

static Span hull(std::initializer_list<double> numbers) {
  if (llvm::any_of(numbers, [](double x) { return std::isnan(x); }))
    return {};
  return {std::min(numbers), std::max(numbers)};
}

static Span operator+(Span x, Span y) {
  if (x.isInfinity() != y.isInfinity())
    return x.isInfinity() ? x : y;
  return hull({x.low + y.low, x.high + y.high});
}

static Span operator*(Span x, Span y) {
  if (x.isPoint() && y.isPoint())
    return hull({x.low * y.low});
  auto times = [](double a, double b) { return a == 0 || b == 0 ? 0 : a * b; };
  return hull({times(x.low, y.low), times(x.low, y.high), times(x.high, y.low),
               times(x.high, y.high)});
}

static Span invert(Span x) {
  if (x.is(0) || (x.low > 0) == (x.high > 0))
    return x.high == 0 && !x.isPoint() ? Span() : hull({1 / x.low, 1 / x.high});
  return {};
}

static Span compare(arith::CmpFPredicate predicate, Span x, Span y) {
  Span outcomes = {1, 0};
  auto allow = [&](bool isPossible, double lhs, double rhs) {
    double holds =
        arith::applyCmpPredicate(predicate, APFloat(lhs), APFloat(rhs));
    if (isPossible)
      outcomes = {std::min(outcomes.low, holds),
                  std::max(outcomes.high, holds)};
  };
  allow(x.low < y.high, 0, 1);
  allow(x.high > y.low, 1, 0);
  allow(x.low <= y.high && y.low <= x.high, 0, 0);
  allow(!x.isPoint() || !y.isPoint(), NAN, 0);
  return outcomes;
}

static Span evaluate(Operation *op, ArrayRef<Span> x) {
  bool isBoolean = op->getResult(0).getType().isInteger(1);
  bool takesBoolean = !x.empty() && op->getOperand(0).getType().isInteger(1);
  Span unknown = isBoolean ? Span{0, 1} : Span();
  if (std::optional<double> number = asNumber(op->getResult(0)))
    return hull({isBoolean ? std::abs(*number) : *number});
  auto rising = [&](double (*function)(double)) {
    return
        [=](auto) { return hull({function(x[0].low), function(x[0].high)}); };
  };
  auto greater = [&](auto) {
    return Span{std::max(x[0].low, x[1].low), std::max(x[0].high, x[1].high)};
  };
  auto lesser = [&](auto) {
    return Span{std::min(x[0].low, x[1].low), std::min(x[0].high, x[1].high)};
  };
  auto ofPoints = [&](double number) {
    return llvm::all_of(x, std::mem_fn(&Span::isPoint)) ? hull({number})
                                                        : unknown;
  };
  return TypeSwitch<Operation *, Span>(op)
      .Case([&](arith::SelectOp) {
        return x[0].isPoint()
                   ? x[x[0].is(1) ? 1 : 2]
                   : hull({x[1].low, x[1].high, x[2].low, x[2].high});
      })
      .Case<arith::ExtFOp, arith::TruncFOp, arith::SIToFPOp>(
          [&](auto) { return takesBoolean ? -x[0] : x[0]; })
      .Case<arith::UIToFPOp, arith::ExtUIOp>(
          [&](auto) { return takesBoolean ? x[0] : unknown; })
      .Case([&](arith::NegFOp) { return -x[0]; })
      .Case([&](arith::AddFOp) { return x[0] + x[1]; })
      .Case([&](arith::SubFOp) { return x[0] + -x[1]; })
      .Case([&](arith::MulFOp) { return x[0] * x[1]; })
      .Case([&](arith::DivFOp) { return x[0] * invert(x[1]); })
      .Case<arith::MaximumFOp, arith::MaxNumFOp>(greater)
      .Case<arith::MinimumFOp, arith::MinNumFOp>(lesser)
      .Case([&](math::AbsFOp) {
        return Span{std::max({x[0].low, -x[0].high, 0.0}),
                    std::max(-x[0].low, x[0].high)};
      })
      .Case<math::ExpOp>(rising(std::exp))
      .Case<math::Exp2Op>(rising(std::exp2))
      .Case<math::ExpM1Op>(rising(std::expm1))
      .Case<math::LogOp>(rising(std::log))
      .Case<math::Log1pOp>(rising(std::log1p))
      .Case<math::SqrtOp>(rising(std::sqrt))
      .Case<math::TanhOp>(rising(std::tanh))
      .Case<math::ErfOp>(rising(std::erf))
      .Case<math::PowFOp, math::FPowIOp>(
          [&](auto) { return ofPoints(std::pow(x[0].low, x[1].low)); })
      .Case([&](math::IsFiniteOp) { return ofPoints(std::isfinite(x[0].low)); })
      .Case([&](math::IsInfOp) { return ofPoints(std::isinf(x[0].low)); })
      .Case([&](math::IsNaNOp) { return ofPoints(0); })
      .Case([&](arith::CmpFOp cmp) {
        return compare(cmp.getPredicate(), x[0], x[1]);
      })
      .Case([&](arith::AndIOp) { return isBoolean ? lesser(op) : unknown; })
      .Case([&](arith::OrIOp) { return isBoolean ? greater(op) : unknown; })
      .Case([&](arith::XOrIOp) {
        return isBoolean ? ofPoints(x[0].low != x[1].low) : unknown;
      })
      .Default(unknown);
}

/// The comparisons that hold just where `condition` does not.
static SmallVector<Value> findOpposites(Value condition) {
  SmallVector<Value> opposites;
  if (auto own = condition.getDefiningOp<arith::CmpIOp>())
    for (auto other : own->getBlock()->getOps<arith::CmpIOp>())
      if (other.getPredicate() == arith::invertPredicate(own.getPredicate()) &&
          llvm::equal(other->getOperands(), own->getOperands()))
        opposites.push_back(other);
  return opposites;
}

/// Whether a key adds nothing if `condition` is as given.
static bool addsNothing(AttentionOp op, Value condition, bool holds) {
  DenseMap<Value, Span> spans;
  spans[condition] = hull({double(holds)});
  for (Value opposite : findOpposites(condition))
    spans[opposite] = hull({double(!holds)});
  auto spanOf = [&](Value value) {
    return spans.lookup_or(value,
                           value.getType().isInteger(1) ? Span{0, 1} : Span());
  };
  Block &score = op.getScore().front();
  for (Operation &inner : score.without_terminator())
    spans.try_emplace(
        inner.getResult(0),
        evaluate(&inner, llvm::map_to_vector(inner.getOperands(), spanOf)));
  ValueRange yielded = score.getTerminator()->getOperands();
  double neutral = op.getReduction() == RowReduction::Max ? -INFINITY : 0;
  return spanOf(yielded.back()).is(neutral) &&
         (yielded.size() == 1 || spanOf(yielded.front()).is(0));
}

static bool peelOne(AttentionOp op) {
  Block &score = op.getScore().front();
  RegionValues values(op.getScore(), op.getRank());
  SmallVector<Value> candidates(score.getArguments());
  for (Operation &inner : score.without_terminator())
    candidates.push_back(inner.getResult(0));
  for (Value value : candidates) {
    if (!value.getType().isInteger(1) || value.use_empty() || asNumber(value) ||
        values.usesScore(value))
      continue;
    for (bool visible : {true, false}) {
      if (!addsNothing(op, value, !visible) || addsNothing(op, value, visible))
        continue;
      Builder b(op.getLoc(), score.getTerminator());
      Expr condition(b, value);
      addToMask(op, (visible ? condition : !condition).value());
      // Where the score still matters, the condition is known.
      b.setInsertionPointToStart(&score);
      for (Value opposite : findOpposites(value))
        opposite.replaceAllUsesWith(condition.like(!visible));
      value.replaceAllUsesWith(condition.like(visible));
      simplifyRegions(op);
      return true;
    }
  }
  return false;
}

void peelZeros(AttentionOp op) {
  while (!op.getScore().empty() && peelOne(op)) {
  }
}

} // namespace attn
