// Operators that work on each element by itself, with broadcasting.

#include "lib/Frontend/Onnx/Node.h"
#include "lib/Frontend/Onnx/Weights.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/ScopedPrinter.h"

#include <numbers>

using namespace mlir;

namespace attn::import {

static bool isFloat(Expr x) { return isa<FloatType>(x.type()); }

Expr maximum(Expr lhs, Expr rhs) {
  return isFloat(lhs) ? apply<arith::MaximumFOp>(lhs, rhs) : max(lhs, rhs);
}

Expr minimum(Expr lhs, Expr rhs) {
  return isFloat(lhs) ? apply<arith::MinimumFOp>(lhs, rhs) : min(lhs, rhs);
}

Expr magnitude(Expr x) {
  return isFloat(x) ? apply<math::AbsFOp>(x) : apply<math::AbsIOp>(x);
}

static Expr quotient(Elements x, const Node &node) {
  return isFloat(x[0]) ? x[0] / x[1] : node.emit.divideIntegers(x[0], x[1]);
}

static Expr modulo(Elements x, const Node &node) {
  Expr rest = isFloat(x[0]) ? apply<arith::RemFOp>(x[0], x[1])
                            : node.emit.divideIntegers(x[0], x[1],
                                                       /*takesRemainder=*/true);
  if (node.integer("fmod", 0))
    return rest;
  Expr isNegative = rest < 0;
  Expr signsDiffer = isNegative ^ (x[1] < 0);
  Expr needsShift = notEqual(rest, 0) & signsDiffer;
  return select(needsShift, rest + x[1], rest);
}

static Expr sign(Expr x) {
  Expr unlessPositive = select(x < 0, -1, x);
  return select(x > 0, 1, unlessPositive);
}

static Expr sigmoid(Expr x) { return 1 / (1 + apply<math::ExpOp>(-x)); }

static Expr softplus(Expr x) {
  Expr rest = apply<math::Log1pOp>(apply<math::ExpOp>(-magnitude(x)));
  return maximum(x, x.like(0)) + rest;
}

static Expr hardSigmoid(Expr x, double alpha, double beta) {
  Expr line = x * alpha + beta;
  line = minimum(line, x.like(1));
  return maximum(line, x.like(0));
}

static Expr clippedLine(Elements x, const Node &node) {
  return hardSigmoid(x[0], node.real("alpha", 0.2), node.real("beta", 0.5));
}

static Expr leakyRelu(Elements x, const Node &node) {
  Expr leak = x[0] * node.real("alpha", 0.01);
  return select(x[0] < 0, leak, x[0]);
}

static Expr elu(Elements x, const Node &node) {
  Expr tail = apply<math::ExpM1Op>(x[0]) * node.real("alpha", 1);
  return select(x[0] < 0, tail, x[0]);
}

static Expr swish(Elements x, const Node &node) {
  return x[0] * sigmoid(x[0] * node.real("alpha", 1));
}

static Expr exactGelu(Expr x) {
  Expr half = x * 0.5;
  return half * (1 + apply<math::ErfOp>(x * (1 / std::numbers::sqrt2)));
}

static Expr tanhGelu(Expr x) {
  Expr half = x * 0.5, cubic = (x * x * 0.044715 + 1) * x;
  return half *
         (1 + apply<math::TanhOp>(cubic * std::sqrt(2 / std::numbers::pi)));
}

static Expr gelu(Elements x, const Node &node) {
  std::string approximation = node.text("approximate", "none");
  if (approximation != "none" && approximation != "tanh")
    refuse("there is no approximation '{}'", approximation);
  return approximation == "none" ? exactGelu(x[0]) : tanhGelu(x[0]);
}

static Expr quickGelu(Elements x, const Node &node) {
  return x[0] * sigmoid(x[0] * node.real("alpha", 1.702F));
}

static Expr isInfinite(Elements x, const Node &node) {
  Expr above = equal(x[0], INFINITY) & node.integer("detect_positive", 1);
  return above | (equal(x[0], -INFINITY) & node.integer("detect_negative", 1));
}

/// The power by the lowest `bits` of `exponent`, wrapping as products do.
static Expr multiplyOut(Expr base, Expr exponent, unsigned bits) {
  if (std::optional<int64_t> known = exponent.asConstant())
    bits = std::min<unsigned>(bits, llvm::bit_width<uint64_t>(*known));
  Expr result = base.like(1);
  for (unsigned bit : llvm::seq(bits)) {
    Expr isSet = notEqual(exponent & (int64_t{1} << bit), 0);
    result = select(isSet, result * base, result);
    base = base * base;
  }
  return result;
}

/// A negative power is cut to a whole number.
static Expr integerPower(Expr base, Expr exponent) {
  unsigned bits = exponent.type().getIntOrFloatBitWidth() - 1;
  Expr ofUnit = multiplyOut(base, exponent, 1);
  Expr reciprocal = select(equal(magnitude(base), 1), ofUnit, 0);
  Expr positive = multiplyOut(base, exponent, bits);
  return select(exponent < 0, reciprocal, positive);
}

static Expr floatPower(Expr base, Expr exponent) {
  APFloat known(0.0);
  matchPattern(exponent.value(), m_ConstantFloat(&known));
  if (known.isExactlyValue(2))
    return base * base;
  if (known.isExactlyValue(3))
    return base * base * base;
  return apply<math::PowFOp>(base, exponent);
}

static Expr raise(Expr base, Expr exponent, bool isNonNegative) {
  Type result = base.type(), f64 = base.builder().getF64Type();
  if (isFloat(base)) {
    base = base.to(widened(result));
    Expr power = floatPower(base, exponent.to(base.type()));
    if (isFloat(exponent) || isNonNegative ||
        llvm::isInt<24>(exponent.asConstant().value_or(INT64_MAX)))
      return power.to(result);
    // Rounding may have made an odd exponent even.
    Expr isOdd = notEqual(exponent & 1, 0);
    return select(isOdd, apply<math::CopySignOp>(power, base), power)
        .to(result);
  }
  if (!isFloat(exponent))
    return integerPower(base, exponent);
  // Floats have too few digits for whole powers. From the 64th on, all but
  // those of 0 and ±1 overflow.
  exponent = exponent.to(f64);
  Expr inexact = apply<math::PowFOp>(base.to(f64), exponent).to(result);
  Expr whole = apply<math::FloorOp>(clamp(exponent, 0, 63));
  Expr exact = multiplyOut(base, whole.toI32(), 6);
  return select(equal(whole, exponent), exact, inexact);
}

static Tensors power(const Node &node) {
  if (node[0].isBoolean() || node[1].isBoolean())
    refuse("it does not take i1");
  auto hasNoSign = [](Value scalar) {
    APFloat number(0.0);
    return matchPattern(scalar, m_ConstantFloat(&number)) &&
           !number.isNegative();
  };
  bool isNonNegative = node[0].known && llvm::all_of(*node[0].known, hasNoSign);
  return {node.emit.map(node[0].element(), node.inputs, [&](Elements x) {
    return raise(x[0], x[1], isNonNegative);
  })};
}

static Tensors where(const Node &node) {
  requireSameType({node[1], node[2]});
  if (!node[0].isBoolean())
    refuse("the condition must be boolean");
  Tensor result = node.emit.map(node[1].element(), node.inputs, [](Elements x) {
    return select(x[0], x[1], x[2]);
  });
  result.isNonNegative |= node[1].isNonNegative && node[2].isNonNegative;
  return {result};
}

static Tensors clip(const Node &node) {
  Tensors given = {node[0]};
  for (size_t bound : {1, 2})
    if (node.has(bound))
      given.push_back(node[bound]);
  requireSameType(given);
  return {node.emit.map(node[0].element(), given, [&](Elements x) {
    Expr result = node.has(1) ? maximum(x[0], x[1]) : x[0];
    return node.has(2) ? minimum(result, x.back()) : result;
  })};
}

static Tensors castTo(const Node &node, Type element, bool toUnsigned) {
  if (toUnsigned)
    return {wrapToBytes(node.emit, node[0])};
  Tensor result = node.emit.convert(node[0], element);
  result.isUnsigned = false;
  return {result};
}

static Tensors dropout(const Node &node) {
  const Tensor &training = node.has(2) ? node[2] : node[0];
  if (node.has(2) && !(training.known && training.known->size() == 1 &&
                       matchPattern(training.known->front(), m_Zero())))
    refuse("only inference is supported; export the model in evaluation mode");
  Type flag = node.emit.b.getI1Type();
  return {node[0], node.emit.map(flag, node[0], [&](Elements x) {
            return constant(x[0].builder(), flag, 1);
          })};
}

namespace {

/// The inputs that an operator takes, and what it gives.
enum class Kind : uint8_t {
  /// Computed in at least f32.
  Floats,
  Numbers,
  Bits,
  Comparison,
  FloatTest,
};

using Body = std::function<Expr(Elements, const Node &)>;

} // namespace

static Tensor mapInputs(const Node &node, size_t count, Kind kind,
                        const Body &body) {
  Tensors inputs;
  for (size_t i : llvm::seq(count))
    inputs.push_back(kind == Kind::Floats || kind == Kind::FloatTest
                         ? node.floats(i)
                         : node[i]);
  requireSameType(inputs);
  Type type = inputs[0].element();
  if ((kind == Kind::Numbers && inputs[0].isBoolean()) ||
      (kind == Kind::Bits && inputs[0].isFloat()))
    refuse("it does not take {}", llvm::to_string(type));
  Type inner = kind == Kind::Floats ? widened(type) : type;
  Type result = kind == Kind::Comparison || kind == Kind::FloatTest
                    ? node.emit.b.getI1Type()
                    : type;
  return node.emit.map(result, inputs, [&](Elements x) {
    auto wide = llvm::map_to_vector(x, [&](Expr e) { return e.to(inner); });
    return body(wide, node).to(result);
  });
}

static Operator withAttributes(StringLiteral name, size_t inputs, Kind kind,
                               StringLiteral attributes, const Body &body,
                               Source source = Source::Anywhere) {
  return {name, inputs,
          [=](const Node &node) -> Tensors {
            return {mapInputs(node, inputs, kind, body)};
          },
          attributes, source};
}

static Operator unary(StringLiteral name, Kind kind, Expr (*body)(Expr)) {
  return withAttributes(name, 1, kind, "",
                        [=](Elements x, const Node &) { return body(x[0]); });
}

/// An activation whose second input, if given, is a bias.
static Operator biased(StringLiteral name, Expr (*activate)(Expr)) {
  auto body = [=](Elements x, const Node &) {
    return activate(x.size() > 1 ? x[0] + x[1] : x[0]);
  };
  return {name, 2, [=](const Node &node) -> Tensors {
            return {mapInputs(node, node.has(1) ? 2 : 1, Kind::Floats, body)};
          }};
}

template <typename Left>
static Operator binary(StringLiteral name, Kind kind, Expr (*body)(Left, Left),
                       Source source = Source::Anywhere) {
  return withAttributes(
      name, 2, kind, "",
      [=](Elements x, const Node &) { return body(x[0], x[1]); }, source);
}

template <typename Left>
static Operator variadic(StringLiteral name, Expr (*combine)(Left, Left),
                         bool averages = false) {
  auto body = [=](Elements x, const Node &) {
    Expr result = std::accumulate(x.begin() + 1, x.end(), x[0], combine);
    return averages ? result / x.size() : result;
  };
  return {name, kVariadic,
          [=](const Node &node) -> Tensors {
            return {mapInputs(node, std::max<size_t>(node.inputs.size(), 1),
                              averages ? Kind::Floats : Kind::Numbers, body)};
          },
          "", Source::MonotonicInputs};
}

ArrayRef<Operator> getElementwiseOperators() {
  using enum Kind;
  constexpr Source kMonotonic = Source::MonotonicInputs;
  static const Operator operators[] = {
      binary<Term>("Add", Numbers, operator+, kMonotonic),
      binary<Term>("Sub", Numbers, operator-),
      binary<Term>("Mul", Numbers, operator*, kMonotonic),
      withAttributes("Div", 2, Numbers, "", quotient, kMonotonic),
      withAttributes("Mod", 2, Numbers, "fmod", modulo),
      {"Pow", 2, power},
      unary("Neg", Numbers, operator-),
      unary("Abs", Numbers, magnitude),
      unary("Sign", Numbers, sign),
      variadic<Term>("Sum", operator+),
      variadic<Term>("Mean", operator+, /*averages=*/true),
      variadic("Max", maximum),
      variadic("Min", minimum),
      {"Clip", 3, clip},

      unary("Reciprocal", Floats, [](Expr x) { return 1 / x; }),
      unary("Sqrt", Floats, apply<math::SqrtOp>),
      unary("Exp", Floats, apply<math::ExpOp>),
      unary("Expm1", Floats, apply<math::ExpM1Op>),
      unary("Log", Floats, apply<math::LogOp>),
      unary("Log1p", Floats, apply<math::Log1pOp>),
      unary("Sin", Floats, apply<math::SinOp>),
      unary("Cos", Floats, apply<math::CosOp>),
      unary("Tanh", Floats, apply<math::TanhOp>),
      unary("Erf", Floats, apply<math::ErfOp>),
      unary("Floor", Floats, apply<math::FloorOp>),
      unary("Ceil", Floats, apply<math::CeilOp>),
      unary("Round", Floats, apply<math::RoundEvenOp>),

      unary("Relu", Numbers, [](Expr x) { return maximum(x, x.like(0)); }),
      unary("Sigmoid", Floats, sigmoid),
      unary("Softplus", Floats, softplus),
      unary("Mish", Floats,
            [](Expr x) { return x * apply<math::TanhOp>(softplus(x)); }),
      unary("HardSwish", Floats,
            [](Expr x) { return x * hardSigmoid(x, 1.0 / 6, 0.5); }),
      withAttributes("HardSigmoid", 1, Floats, "alpha beta", clippedLine),
      withAttributes("LeakyRelu", 1, Floats, "alpha", leakyRelu),
      withAttributes("Elu", 1, Floats, "alpha", elu),
      withAttributes("Gelu", 1, Floats, "approximate", gelu),
      unary("com.microsoft.Gelu", Floats, exactGelu),
      biased("com.microsoft.BiasGelu", exactGelu),
      biased("com.microsoft.FastGelu", tanhGelu),
      withAttributes("com.microsoft.QuickGelu", 1, Floats, "alpha", quickGelu),
      withAttributes("Swish", 1, Floats, "alpha", swish),
      withAttributes(
          "GeGLU", 2, Floats, "approximate",
          [](Elements x, const Node &node) { return gelu(x, node) * x[1]; }),
      withAttributes(
          "SwiGLU", 2, Floats, "alpha",
          [](Elements x, const Node &node) { return swish(x, node) * x[1]; }),

      binary<Term>("Equal", Comparison, equal),
      binary<Term>("Less", Comparison, operator<),
      binary<Term>("LessOrEqual", Comparison, operator<=),
      binary<Term>("Greater", Comparison, operator>),
      binary<Term>("GreaterOrEqual", Comparison, operator>=),
      unary("IsNaN", FloatTest, [](Expr x) { return notEqual(x, x); }),
      withAttributes("IsInf", 1, FloatTest, "detect_negative detect_positive",
                     isInfinite),
      {"Where", 3, where},

      binary<Term>("And", Bits, operator&),
      binary<Term>("Or", Bits, operator|),
      binary<Term>("Xor", Bits, operator^),
      unary("Not", Bits, operator!),
      binary<Term>("BitwiseAnd", Bits, operator&),
      binary<Term>("BitwiseOr", Bits, operator|),
      binary<Term>("BitwiseXor", Bits, operator^),
      unary("BitwiseNot", Bits, [](Expr x) { return x ^ -1; }),

      // The last two attributes concern 8-bit floats only.
      {"Cast", 1,
       [](const Node &node) {
         return castTo(node, node.elementType("to"),
                       isUnsigned(node.integer("to")));
       },
       "to saturate round_mode"},
      {"CastLike", 2,
       [](const Node &node) {
         return castTo(node, node[1].element(), node[1].isUnsigned);
       },
       "saturate round_mode"},
      {"Identity", 1, [](const Node &node) { return Tensors{node[0]}; }, "",
       Source::FirstInput},
      {"Dropout", 3, dropout, "ratio seed"},
  };
  return operators;
}

} // namespace attn::import
