#include "lib/Emit/Elementary.h"

#include "dialect/NumberFormat.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

#include <numbers>

using namespace mlir;
using namespace std::numbers;

namespace attn {

Expr evaluate(ArrayRef<double> polynomial, Expr x) {
  Expr sum = x.like(polynomial.front());
  for (double coefficient : polynomial.drop_front())
    sum = fma(sum, x, coefficient);
  return sum;
}

namespace {

struct Format {
  int bits, fraction, bias;
  /// The first is short, so that its product with an exponent is exact.
  double ln2High, ln2Low;
  /// How many terms of each series reach the format's precision.
  int expTerms, logTerms;
};
constexpr Format kF32 = {32, 23, 127, 0x1.63p-1, ln2 - 0x1.63p-1, 7, 4};
constexpr Format kF64 = {64, 52, 1023, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33,
                         13, 10};

const Format &formatOf(Expr x) {
  return getElementTypeOrSelf(x.type()).isF64() ? kF64 : kF32;
}

template <typename Op, typename... Operands>
Expr call(Expr x, Operands... others) {
  return {x.builder(), Op::create(x.builder(), x.value(), others.value()...)};
}

Expr magnitude(Expr x) { return call<math::AbsFOp>(x); }
Expr withSignOf(Expr x, Expr sign) { return call<math::CopySignOp>(x, sign); }

Expr bitsOf(Expr x) {
  return reinterpret(x, x.builder().getIntegerType(formatOf(x).bits));
}

Expr fromBits(Expr bits, Expr model) {
  return reinterpret(bits, getElementTypeOrSelf(model.type()));
}

/// Unlike `clamp`, it keeps a NaN.
Expr limit(Expr x, double lowest, double highest) {
  x = select(x < lowest, lowest, x);
  return select(x > highest, highest, x);
}

// Exponentials

/// The whole number nearest to a float, in both forms.
struct Whole {
  explicit Whole(Expr x) {
    Expr rounder = x.like(std::ldexp(1.5, formatOf(x).fraction));
    Expr sum = x + rounder, bits = bitsOf(sum);
    real = sum - rounder;
    integer = bits - bitsOf(rounder);
  }

  Expr real, integer;
};

Expr powerOfTwo(Expr exponent, Expr model) {
  const Format &format = formatOf(model);
  return fromBits((exponent + format.bias) << format.fraction, model);
}

/// e^r − 1, for |r| ≤ ln 2 / 2.
Expr expSeries(Expr r) {
  SmallVector<double> terms = {0.5};
  for (int power = 3; power <= formatOf(r).expTerms; ++power)
    terms.insert(terms.begin(), terms.front() / power);
  Expr square = r * r;
  return fma(evaluate(terms, r), square, r);
}

Expr subtractLn2(Expr x, Expr times) {
  const Format &format = formatOf(x);
  return fma(times, -format.ln2Low, fma(times, -format.ln2High, x));
}

/// `unit` is the base's logarithm to the base 2.
Expr exponential(Expr x, double unit) {
  const Format &format = formatOf(x);
  double lowest = -(format.bias + format.fraction + 1) / unit;
  Expr bounded = limit(x, lowest, (format.bias + 2) / unit);
  Whole n(bounded * unit);
  Expr r = unit == 1 ? (bounded - n.real) * ln2 : subtractLn2(bounded, n.real);
  // In two steps, as 2^n itself may not be a number. A hidden score gets its 0
  // without an underflow, which some CPUs take long over.
  Expr half = call<arith::ShRSIOp>(n.integer, n.integer.like(1));
  Expr scaled = expSeries(r) + 1;
  scaled = scaled * powerOfTwo(half, x);
  Expr rest = powerOfTwo(n.integer - half, x);
  return scaled * select(x < lowest, 0, rest);
}

Expr expandExp(Expr x, Expr) { return exponential(x, log2e); }
Expr expandExp2(Expr x, Expr) { return exponential(x, 1); }

Expr expandExpm1(Expr x, Expr) {
  Expr bounded = limit(x, -40, (formatOf(x).bias + 1.25) * ln2);
  Whole n(bounded * log2e);
  Expr half = powerOfTwo(n.integer - 1, x);
  Expr series = expSeries(subtractLn2(bounded, n.real));
  Expr result = fma(series, half, half - 0.5) * 2;
  return select(magnitude(x) < 0x1p-60, x, result);
}

/// From here on e^−x is nothing beside e^x, which overflows before its half.
constexpr double kOneSided = 40;

Expr expandSinh(Expr x, Expr) {
  Expr a = magnitude(x), isLarge = a > kOneSided;
  Expr t = call<math::ExpM1Op>(select(isLarge, a * 0.5, a));
  Expr power = t + 1, small = (t + t / power) * 0.5;
  return withSignOf(select(isLarge, power * 0.5 * power, small), x);
}

Expr expandCosh(Expr x, Expr) {
  Expr a = magnitude(x), isLarge = a > kOneSided;
  Expr t = call<math::ExpOp>(select(isLarge, a * 0.5, a));
  Expr small = (t + 1 / t) * 0.5;
  return select(isLarge, t * 0.5 * t, small);
}

// Logarithms

/// `combine` gets e and log m, where x = 2^e · m and m is near 1.
Expr logarithm(Expr x, function_ref<Expr(Expr, Expr)> combine) {
  const Format &format = formatOf(x);
  Expr isTiny = x < std::ldexp(1, 1 - format.bias);
  Expr bits = bitsOf(select(isTiny, x * std::ldexp(1, format.fraction), x));
  Expr above = bits - bitsOf(x.like(sqrt2 / 2));
  Expr e = call<arith::ShRSIOp>(above, bits.like(format.fraction));
  Expr f = fromBits(bits - (e << format.fraction), x) - 1;
  e = e.toI32().to(getElementTypeOrSelf(x.type()));
  e = select(isTiny, e - format.fraction, e);

  // log m = 2 atanh s = 2s + s · tail, and 2s = f − s · f.
  SmallVector<double> terms;
  for (int k = format.logTerms; k > 0; --k)
    terms.push_back(2.0 / (2 * k + 1));
  Expr s = f / (f + 2), square = s * s;
  Expr tail = square * evaluate(terms, square);
  Expr result = combine(e, fma(s, tail - f, f));
  result = select(x < INFINITY, result, x);
  result = select(x < 0, NAN, result);
  return select(equal(x, 0), -INFINITY, result);
}

Expr expandLog(Expr x, Expr) {
  return logarithm(x, [](Expr e, Expr near) { return subtractLn2(near, -e); });
}

Expr expandLog2(Expr x, Expr) {
  return logarithm(x, [](Expr e, Expr near) { return fma(near, log2e, e); });
}

/// What rounding drops from 1 + x is added back to first order.
Expr expandLog1p(Expr x, Expr) {
  Expr sum = x + 1, dropped = (x - (sum - 1)) / sum;
  Expr result = logarithm(
      sum, [&](Expr e, Expr near) { return subtractLn2(near + dropped, -e); });
  return select(equal(sum, 1), x, result);
}

// Fits for f32

/// A minimax fit of erf(x) / x by a quotient in x², up to where erf rounds
/// to 1.
Expr expandErf(Expr x, Expr) {
  constexpr double end = 3.92;
  constexpr double numerator[] = {2.05011952e-06, 0.00028488203, 0.00376552856,
                                  0.0527484491,   0.190404221,   1.12837911};
  constexpr double denominator[] = {3.80920173e-05, 0.00116251665, 0.014969036,
                                    0.114108205,    0.502074063,   1};
  Expr square = x * x, top = x * evaluate(numerator, square);
  Expr quotient = top / evaluate(denominator, square);
  Expr one = withSignOf(x.like(1), x);
  return select(square > end * end, one, quotient);
}

/// erfc(a) = e^(−a²) · t · fit(2t − 1), with t = 2 / (2 + a).
Expr expandErfc(Expr x, Expr) {
  constexpr double fit[] = {2.525693e-05,  -0.000266418018, 0.000360949233,
                            0.00152350103, -0.00321663291,  -0.0107521054,
                            0.0182177707,  0.139735833,     0.343580473,
                            0.510791356};
  Expr a = limit(magnitude(x), 0, 10.2), t = 2 / (a + 2);
  // The square of the first twelve bits is exact.
  Expr head = fromBits(bitsOf(a) & -4096, a), tail = head - a;
  Expr result = t * evaluate(fit, fma(t, 2, -1));
  result = result * (expSeries(tail * (head + a)) + 1);
  result = result * call<math::ExpOp>(-(head * head));
  return select(x < 0, 2 - result, result);
}

Expr expandAtan2(Expr y, Expr x) {
  // (atan(t) / t − 1) / t² on [0, 1], in t².
  constexpr double fit[] = {-0.00236409901, 0.0134147984,  -0.0357178038,
                            0.0623689093,   -0.0865050078, 0.110320905,
                            -0.142783515,   0.199997285,   -0.333333316};
  Expr up = magnitude(y), across = magnitude(x), isSteep = up > across;
  Expr shorter = select(isSteep, across, up);
  Expr t = shorter / select(isSteep, up, across);
  Expr diagonal = select(equal(up, 0), up, 1);
  t = select(equal(up, across), diagonal, t);
  Expr square = t * t, cube = square * t;
  Expr angle = fma(evaluate(fit, square), cube, t);
  angle = select(isSteep, pi / 2 - angle, angle);
  Expr isLeft = bitsOf(x) < 0;
  return withSignOf(select(isLeft, pi - angle, angle), y);
}

Expr cosineOfArcsine(Expr x) {
  Expr below = 1 - x;
  return call<math::SqrtOp>(below * (1 + x));
}

Expr expandAtan(Expr x, Expr) { return expandAtan2(x, x.like(1)); }
Expr expandAsin(Expr x, Expr) { return expandAtan2(x, cosineOfArcsine(x)); }
Expr expandAcos(Expr x, Expr) { return expandAtan2(cosineOfArcsine(x), x); }

// These take an f32 as an f64, whose spare digits keep them short.

Expr expandLog10(Expr x, Expr) { return call<math::LogOp>(x) * log10e; }

Expr expandCbrt(Expr x, Expr) {
  Expr third = call<math::LogOp>(magnitude(x)) * (1.0 / 3);
  return withSignOf(call<math::ExpOp>(third), x);
}

Expr expandPower(Expr x, Expr y) {
  Expr a = magnitude(x), rate = call<math::LogOp>(a);
  Expr isOne = equal(magnitude(y), INFINITY);
  isOne = isOne & equal(a, 1);
  isOne = isOne | equal(x, 1);
  isOne = isOne | equal(y, 0);
  Expr result = call<math::ExpOp>(rate * y), half = y * 0.5;
  Expr isEven = equal(call<math::FloorOp>(half), half);
  Expr isWhole = equal(call<math::FloorOp>(y), y);
  Expr isOdd = isWhole & !isEven, hasNoRoot = x < 0;
  hasNoRoot = hasNoRoot & !isWhole;
  hasNoRoot = hasNoRoot & (a < INFINITY);
  result = select(isOdd, withSignOf(result, x), result);
  return select(isOne, 1, select(hasNoRoot, NAN, result));
}

Expr expandAsinh(Expr x, Expr) {
  Expr a = magnitude(x), square = a * a;
  Expr excess = square / (call<math::SqrtOp>(square + 1) + 1);
  Expr result = withSignOf(call<math::Log1pOp>(a + excess), x);
  return select(a < INFINITY, result, x);
}

Expr expandAcosh(Expr x, Expr) {
  Expr result = call<math::LogOp>(x + call<math::SqrtOp>(fma(x, x, -1)));
  return select(x < 1, NAN, result);
}

Expr expandAtanh(Expr x, Expr) {
  Expr up = call<math::Log1pOp>(x);
  return (up - call<math::Log1pOp>(-x)) * 0.5;
}

/// sin(x + shift · π/2).
Expr shiftedSine(Expr x, int shift) {
  // 2/π in pieces whose products with an f32 are exact. Whole turns drop out of
  // each, so the largest arguments lose nothing.
  constexpr double pieces[] = {0xa2f9836p-28,  0xe4e4415p-56,  0x29fc275p-84,
                               0x7d1f534p-112, 0xddc0db6p-140, 0x295993cp-168,
                               0x439041fp-196};
  auto inTurn = [](Expr quarters) {
    return fma(call<math::FloorOp>(quarters * 0.25), -4, quarters);
  };
  Expr quadrant = x.like(shift), rest = x.like(0);
  for (double piece : pieces) {
    Expr part = x * piece, whole = call<math::RoundEvenOp>(part);
    rest = rest + (part - whole);
    Expr carry = call<math::RoundEvenOp>(rest);
    rest = rest - carry;
    quadrant = quadrant + (inTurn(whole) + carry);
  }
  quadrant = inTurn(quadrant);

  Expr angle = rest * (pi / 2), square = angle * angle;
  auto series = [&](int last) {
    Expr sum = x.like(1);
    for (int power = last; power > 1; power -= 2)
      sum = fma(sum, square * (-1.0 / (power * (power - 1))), 1);
    return sum;
  };
  Expr isLower = quadrant > 1.5, sine = series(11) * angle, cosine = series(12);
  Expr isOdd = equal(select(isLower, quadrant - 2, quadrant), 1);
  Expr result = select(isOdd, cosine, sine);
  return select(isLower, -result, result);
}

Expr expandSin(Expr x, Expr) {
  Expr sine = shiftedSine(x, 0);
  return select(equal(x, 0), x, sine);
}

Expr expandCos(Expr x, Expr) { return shiftedSine(x, 1); }

Expr expandTan(Expr x, Expr) {
  Expr sine = expandSin(x, x);
  return sine / shiftedSine(x, 1);
}

enum class Precision : uint8_t { F32OrF64, F32, F32InF64 };

struct Function {
  StringLiteral name;
  Precision precision;
  /// A function of one operand gets it twice.
  Expr (*expand)(Expr, Expr);
};

using enum Precision;
constexpr Function kFunctions[] = {
    {"exp", F32OrF64, expandExp},     {"exp2", F32OrF64, expandExp2},
    {"expm1", F32OrF64, expandExpm1}, {"sinh", F32OrF64, expandSinh},
    {"cosh", F32OrF64, expandCosh},   {"log", F32OrF64, expandLog},
    {"log2", F32OrF64, expandLog2},   {"log1p", F32OrF64, expandLog1p},
    {"erf", F32, expandErf},          {"erfc", F32, expandErfc},
    {"atan", F32, expandAtan},        {"atan2", F32, expandAtan2},
    {"asin", F32, expandAsin},        {"acos", F32, expandAcos},
    {"log10", F32InF64, expandLog10}, {"cbrt", F32InF64, expandCbrt},
    {"powf", F32InF64, expandPower},  {"fpowi", F32InF64, expandPower},
    {"asinh", F32InF64, expandAsinh}, {"acosh", F32InF64, expandAcosh},
    {"atanh", F32InF64, expandAtanh}, {"sin", F32InF64, expandSin},
    {"cos", F32InF64, expandCos},     {"tan", F32InF64, expandTan}};

struct Expansion : RewritePattern {
  Expansion(MLIRContext *context, const Function &function)
      : RewritePattern(("math." + function.name).str(), /*benefit=*/1, context),
        function(function) {}

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    Type type = getElementTypeOrSelf(op->getResult(0));
    if (type.isF64() && function.precision != F32OrF64)
      return rewriter.notifyMatchFailure(op, "the fit is only for f32");
    Builder b(op->getLoc(), rewriter);
    bool isWide = type.isF64() || function.precision == F32InF64;
    Exprs x = wrap(b, op->getOperands());
    for (Expr &operand : x)
      operand = operand.to(isWide ? b.getF64Type() : b.getF32Type());
    Expr result = function.expand(x.front(), x.back());
    rewriter.replaceOp(
        op, (type.isF64() ? result : result.toF32()).to(type).value());
    return success();
  }

  const Function &function;
};

} // namespace

void addElementaryFunctions(RewritePatternSet &patterns,
                            function_ref<bool(StringRef)> isWanted) {
  for (const Function &function : kFunctions)
    if (isWanted(function.name))
      patterns.add<Expansion>(patterns.getContext(), function);
}

} // namespace attn
