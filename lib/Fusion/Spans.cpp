#include "lib/Fusion/Spans.h"

#include "lib/Fusion/ScalarRegions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attn {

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

Span unknownSpan(Value value) {
  return value.getType().isInteger(1) ? Span{0, 1} : Span();
}

Span evaluateOnSpans(Operation *op, ArrayRef<Span> x) {
  bool isBoolean = op->getResult(0).getType().isInteger(1);
  bool takesBoolean = !x.empty() && op->getOperand(0).getType().isInteger(1);
  Span unknown = unknownSpan(op->getResult(0));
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

} // namespace attn
