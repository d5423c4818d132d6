#include "lib/Fusion/Gates/FindGate.h"

#include "dialect/CumulativeOps.h"
#include "dialect/MapTensors.h"
#include "lib/Sizes/Views.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;

namespace attn {

using Factor = Monomial::Factor;

/// Longer expressions are left alone, since one that shares its operands can
/// double in size at each step.
static constexpr unsigned kMaxSteps = 4096;

static llvm::Error refuse(const Twine &why) {
  return llvm::createStringError(why);
}

Expr multiplyOut(Builder &b, const Monomial &product) {
  if (product.number == 1 && product.factors.size() == 1 &&
      !product.factors[0].divides)
    return {b, product.factors[0].value};
  Expr result = f32Constant(b, product.number);
  for (auto [value, divides] : product.factors) {
    Expr factor = Expr(b, value).toF32();
    result = divides ? result / factor : result * factor;
  }
  return result;
}

/// `sum` may be null.
static Expr addTerm(Expr sum, Expr term) {
  return sum.value() ? sum + term.toF32() : term.toF32();
}

/// Whether two values of the code are computed alike.
static bool isSame(Value lhs, Value rhs) {
  Operation *left = lhs.getDefiningOp(), *right = rhs.getDefiningOp();
  return lhs == rhs ||
         (left && right &&
          OperationEquivalence::isEquivalentTo(
              left, right,
              [](Value x, Value y) { return success(isSame(x, y)); }, nullptr,
              OperationEquivalence::IgnoreLocations));
}

static bool isSame(const Monomial &lhs, const Monomial &rhs, double sign = 1) {
  return lhs.number == sign * rhs.number &&
         std::ranges::is_permutation(
             lhs.factors, rhs.factors, [](const Factor &x, const Factor &y) {
               return x.divides == y.divides && isSame(x.value, y.value);
             });
}

namespace {

/// A multiple of a running sum, or of the logarithm of a running product.
struct Total {
  ReadOp read;
  Monomial rate;
  /// Whether it is the product itself, which has a sign.
  bool isSigned = false;
};

/// Takes the weight apart in one part of the matrix.
class Factorizer {
public:
  Factorizer(WeightCode &code, Triangle triangle)
      : code(code), b(code.query.builder()), triangle(std::move(triangle)) {}

  llvm::Error run();
  Monomial factorize(Value scalar, Monomial product = {}, bool divides = false);
  /// `product` as a sum, in which running sums and pairs of tokens stand alone.
  SmallVector<Monomial> expand(Monomial product);

  Monomial rest;
  /// Those at the query, whose opposites are at the key, and those over the
  /// tokens between the two.
  SmallVector<Total> totals;

private:
  bool isExponential(Operation *op);
  llvm::Error addExponential(const Factor &power);
  std::optional<Expr> findTermAtKey(Total &total, Expr token);
  llvm::Error cancelTotals();

  WeightCode &code;
  Builder &b;
  Triangle triangle;
  unsigned steps = 0;
};

} // namespace

Monomial Factorizer::factorize(Value scalar, Monomial product, bool divides) {
  scalar = triangle.resolve(scalar);
  Operation *op = ++steps < kMaxSteps ? scalar.getDefiningOp() : nullptr;
  if (Span span = triangle.spanOf(scalar); span.isPoint()) {
    product.number *= divides ? 1 / span.low : span.low;
  } else if (isa_and_present<arith::NegFOp>(op)) {
    product.number *= -1;
    return factorize(op->getOperand(0), product, divides);
  } else if (Span own = isa_and_present<math::AbsFOp>(op)
                            ? triangle.spanOf(op->getOperand(0))
                            : Span();
             own.high <= 0 || own.low >= 0) {
    product.number *= own.high <= 0 ? -1 : 1;
    return factorize(op->getOperand(0), product, divides);
  } else if (isa_and_present<arith::MulFOp, arith::DivFOp>(op)) {
    return factorize(op->getOperand(1),
                     factorize(op->getOperand(0), product, divides),
                     divides != isa<arith::DivFOp>(op));
  } else {
    product.factors.push_back({scalar, divides});
  }
  return product;
}

SmallVector<Monomial> Factorizer::expand(Monomial product) {
  Factor *sum = llvm::find_if(product.factors, [&](const Factor &x) {
    return !x.divides && (code.usesBoth(x.value) || code.usesTotal(x.value)) &&
           isa_and_present<arith::AddFOp, arith::SubFOp>(
               x.value.getDefiningOp());
  });
  if (product.number == 0)
    return {};
  if (sum == product.factors.end() || steps >= kMaxSteps)
    return {product};
  Operation *op = sum->value.getDefiningOp();
  product.factors.erase(sum);
  SmallVector<Monomial> terms = expand(factorize(op->getOperand(0), product));
  product.number *= isa<arith::SubFOp>(op) ? -1 : 1;
  terms.append(expand(factorize(op->getOperand(1), product)));
  return terms;
}

llvm::Error Factorizer::addExponential(const Factor &power) {
  Operation *op = power.value.getDefiningOp();
  double scale = isa<math::Exp2Op>(op) ? std::numbers::ln2 : 1;
  if (isa<math::PowFOp>(op))
    scale = std::log(triangle.spanOf(op->getOperand(0)).low);
  Value exponent = op->getOperands().back();
  Expr others;
  for (Monomial term :
       expand(factorize(exponent, {power.divides ? -scale : scale}))) {
    auto moving = llvm::filter_to_vector(term.factors, [&](const Factor &x) {
      return code.usesTokens(x.value);
    });
    Value total =
        moving.size() == 1 && !moving[0].divides ? moving[0].value : Value();
    auto logarithm = total ? total.getDefiningOp<math::LogOp>() : nullptr;
    Value read = logarithm ? triangle.resolve(logarithm.getOperand()) : total;
    Operation *cumulative = read ? code.findCumulative(read) : nullptr;
    if (cumulative && isa<CumProdOp>(cumulative) == bool(logarithm)) {
      llvm::erase_if(term.factors, [&](Factor x) { return x.value == total; });
      totals.push_back({read.getDefiningOp<ReadOp>(), term});
    } else {
      others = addTerm(others, multiplyOut(b, term));
    }
  }
  // The terms of one token are the exponent on the diagonal. Those of two could
  // overflow apart where their sum does not.
  if (others.value() && code.usesBoth(others))
    return refuse("an exponent has terms of both tokens beside running sums");
  if (others.value())
    rest.factors.push_back({exp(others)});
  return llvm::Error::success();
}

/// The key's own term of a total, if that runs along `token` and nothing else.
std::optional<Expr> Factorizer::findTermAtKey(Total &total, Expr token) {
  Cumulative op(code.findCumulative(total.read));
  Exprs point = wrap(b, total.read.getIndices());
  if (point[op.axis].value() != token.value() ||
      llvm::count_if(point, [&](Expr x) { return code.usesTokens(x); }) != 1)
    return std::nullopt;
  point[op.axis] = code.key;
  return code.code.elementOf(op.input, point);
}

llvm::Error Factorizer::cancelTotals() {
  auto isAtKey = [&](Total &total) {
    return !code.uses(total.read, code.query);
  };
  SmallVector<Total> atKey;
  for (Total &total : totals)
    if (isAtKey(total))
      atKey.push_back(total);
  llvm::erase_if(totals, isAtKey);
  for (Total &total : totals) {
    Operation *cumulative = code.findCumulative(total.read);
    Cumulative op(cumulative);
    Exprs point = wrap(b, total.read.getIndices());
    if (std::exchange(point[op.axis], code.key).value() != code.query.value())
      return refuse("a running sum does not run along the tokens");
    if (code.usesBoth(total.read))
      continue;
    std::optional<Expr> term = findTermAtKey(total, code.query);
    Total *opposite = llvm::find_if(atKey, [&](Total &other) {
      Cumulative its(code.findCumulative(other.read));
      std::optional<Expr> same = findTermAtKey(other, code.key);
      return std::tie(its.isProduct, its.isExclusive, its.isReversed) ==
                 std::tie(op.isProduct, op.isExclusive, op.isReversed) &&
             other.isSigned == total.isSigned &&
             isSame(other.rate, total.rate, -1) && term && same &&
             isSame(term->value(), same->value());
    });
    if (opposite != atKey.end())
      atKey.erase(opposite);
    else if (term && total.isSigned && total.rate.number == 1 && !op.isReversed)
      // Pᵢ / (Pⱼ + ε) is Pᵢ / Pⱼ, times Pⱼ / (Pⱼ + ε) of the key alone.
      rest.factors.push_back({code.code.read(cumulative->getResult(0), point)});
    else
      return refuse("a running sum at the query has no opposite at the key");
  }
  if (!atKey.empty())
    return refuse("a running sum at the key has no opposite at the query");
  return llvm::Error::success();
}

bool Factorizer::isExponential(Operation *op) {
  if (!isa_and_present<math::PowFOp>(op))
    return isa_and_present<math::ExpOp, math::Exp2Op>(op);
  Span base = triangle.spanOf(op->getOperand(0));
  return base.isPoint() && base.low > 0 && !base.isInfinity();
}

llvm::Error Factorizer::run() {
  Monomial weight = factorize(code.weight);
  rest.number = weight.number;
  int sums = 0;
  for (const Factor &factor : weight.factors) {
    Operation *op = factor.value.getDefiningOp();
    bool isOfBoth = code.usesBoth(factor.value);
    if (factor.value == code.sum && !factor.divides) {
      ++sums;
    } else if (isa_and_present<CumProdOp>(code.findCumulative(factor.value))) {
      totals.push_back({cast<ReadOp>(op), {factor.divides ? -1.0 : 1.0}, true});
    } else if (isExponential(op) &&
               (isOfBoth || code.usesTotal(factor.value))) {
      if (llvm::Error error = addExponential(factor))
        return error;
    } else if (isOfBoth) {
      return refuse("a factor that depends on both tokens is no decay");
    } else {
      rest.factors.push_back(factor);
    }
  }
  if (code.sum && sums != 1 && rest.number != 0)
    return refuse("the scores are not linear in Q Kᵀ");
  return cancelTotals();
}

/// The conditions on one token without which every weight is 0.
static SmallVector<Assumption> findMasks(WeightCode &code,
                                         FunctionSizes &sizes) {
  SmallVector<Assumption> masks;
  auto hides = [&](Assumption assumption) {
    SmallVector<Assumption> all = masks;
    all.push_back(assumption);
    return Triangle(code, sizes, Triangle::Past, all)
               .spanOf(code.weight)
               .is(0) &&
           Triangle(code, sizes, Triangle::Present, all)
               .spanOf(code.weight)
               .is(0);
  };
  for (Operation &op : code.region.front()) {
    Value test = op.getResult(0);
    if (!test.getType().isInteger(1) || !code.usesTokens(test) ||
        code.usesBoth(test) || code.uses(test, code.channel))
      continue;
    for (bool holds : {true, false})
      if (hides({test, !holds}) && !hides({test, holds}))
        masks.emplace_back(test, holds);
  }
  return masks;
}

/// The running product of the signs, since the gate has only magnitudes.
static Value multiplySigns(Builder &b, const Cumulative &op) {
  Value signs =
      mapTensors(b, whole(op.input), whole(createEmptyLike(b, op.input)),
                 [](Elements x) { return select(x[0] < 0, x[0].like(-1), 1); });
  return CumProdOp::create(b, signs.getType(), signs, op.axis, op.isExclusive,
                           op.isReversed);
}

llvm::Expected<GatedWeight> GatedWeight::find(Builder &outer, WeightCode &code,
                                              FunctionSizes &sizes) {
  Builder &b = code.query.builder();
  GatedWeight found = {.masks = findMasks(code, sizes)};
  auto within = [&](Triangle::Part part) {
    return Triangle(code, sizes, part, found.masks);
  };
  if (!within(Triangle::Future).spanOf(code.weight).is(0))
    return refuse("the mask is not just causal");
  Factorizer past(code, within(Triangle::Past));
  Factorizer present(code, within(Triangle::Present));
  for (Factorizer *part : {&past, &present})
    if (llvm::Error error = part->run())
      return error;
  if (!isSame(past.rest, present.rest) || !std::isfinite(past.rest.number))
    return refuse(
        "the diagonal does not follow the rule of the keys before it");
  if (past.totals.empty())
    return refuse("no running sum decays the scores");
  found.rest = past.rest;

  // The gate of a token counts even where a mask hides that token.
  auto unmasked = [&](Triangle::Part part) {
    return Triangle(code, sizes, part, {});
  };
  Factorizer gates(code, unmasked(Triangle::Past));
  for (Total &total : llvm::concat<Total>(past.totals, present.totals)) {
    if (!code.usesBoth(total.read))
      continue;
    // A sum over the matrix must take just the tokens after the key.
    Cumulative op(code.findCumulative(total.read));
    Expr term = code.code.elementOf(op.input, wrap(b, total.read.getIndices()));
    if (op.isExclusive || op.isReversed ||
        !unmasked(Triangle::Present).spanOf(term).is(op.isProduct) ||
        !unmasked(Triangle::Future).spanOf(term).is(op.isProduct))
      return refuse("a running sum over the matrix does not start at the key");
  }
  for (Total &total : past.totals) {
    Cumulative op(code.findCumulative(total.read));
    Exprs point = wrap(b, total.read.getIndices()), from = point;
    // Such sums differ by the terms from the key's to that before the query's.
    if (op.isExclusive != op.isReversed)
      from[op.axis] = max(code.query - 1, 0);
    Expr step;
    for (const Monomial &term :
         gates.expand(gates.factorize(code.code.elementOf(op.input, from))))
      step = addTerm(step, multiplyOut(b, term));
    if (!step.value())
      step = f32Constant(b, 0);
    if (code.uses(step, code.key))
      return refuse("a running sum has terms that depend on the key");
    if (op.isProduct)
      step = log(Expr(b, math::AbsFOp::create(b, step)));
    total.rate.number *= op.isReversed ? -1 : 1;
    total.rate.factors.push_back({step});
    found.gate = addTerm(found.gate, multiplyOut(b, total.rate));
    if (!total.isSigned)
      continue;
    if (code.usesBoth(total.read))
      return refuse("a running product over the matrix may change its sign");
    Value signs = multiplySigns(outer, op);
    for (Expr token : {code.query, code.key}) {
      point[op.axis] = token;
      found.rest.factors.push_back({code.code.read(signs, point)});
    }
  }
  return found;
}

} // namespace attn
