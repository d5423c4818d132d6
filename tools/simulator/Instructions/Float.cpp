//===- Float.cpp - Floating-point arithmetic and comparison ---------------===//
//
// 16-bit types are computed as floats. Approximate instructions are as exact as
// the C library.
//
//===----------------------------------------------------------------------===//

#include "Instructions/Decoders.h"
#include "Machine/Warp.h"

#include <cmath>

using namespace sim;

namespace {

struct Format {
  Type type;
  bool flushesSubnormals;

  template <typename Real>
  void flush(Lanes<Real> &values) const {
    if (!flushesSubnormals)
      return;
    Real smallest = type.kind == Type::Float && type.bits == 16
                        ? Real(0x1p-14)
                        : std::numeric_limits<Real>::min();
    for (Real &x : values)
      x = std::abs(x) < smallest ? std::copysign(Real(0), x) : x;
  }

  template <typename Real>
  Lanes<Real> read(const Warp &warp, Operand operand, unsigned element) const {
    Lanes<Real> values = warp.readReal<Real>(operand, type, element);
    flush(values);
    return values;
  }
};

template <typename Real>
using Formula = std::function<Lanes<Real>(const Warp &, unsigned element)>;

/// `function` of the next `Arity` arguments.
template <typename Real, size_t Arity, typename Function>
Formula<Real> lanewise(Statement &s, Format format, Function function) {
  // With two types, as in `add.f32.f16`, the second is of all but the last
  // source.
  Format leading = s.isFloat() ? Format{s.takeType(), false} : format;
  std::array<std::pair<Operand, Format>, Arity> sources;
  for (size_t i = 0; i < Arity; ++i)
    sources[i] = {s.scalar(), i + 1 < Arity ? leading : format};
  return [=](const Warp &warp, unsigned element) {
    auto run = [&](const auto &...source) {
      return mapLanes(
          [&](auto... x) -> Real { return function(x...); },
          source.second.template read<Real>(warp, source.first, element)...);
    };
    Lanes<Real> result = std::apply(run, sources);
    format.flush(result);
    return result;
  };
}

template <typename Real>
Formula<Real> decodeExtremum(Statement &s, Format format) {
  // The minimum is the maximum of the negated values.
  Real sign = s.name() == "max" ? 1 : -1;
  auto pick = [sign, keepsNaN = s.take("NaN")](Real a, Real b) {
    bool first = a == b ? !std::signbit(a * sign) : a * sign > b * sign;
    return first || std::isnan(keepsNaN ? a : b) ? a : b;
  };
  return lanewise<Real, 2>(s, format, pick);
}

template <typename Real>
Formula<Real> decodeFormula(Statement &s, Format format) {
  auto unary = [&](auto f) { return lanewise<Real, 1>(s, format, f); };
  auto binary = [&](auto f) { return lanewise<Real, 2>(s, format, f); };
  std::string_view name = s.name();
  if (name == "add")
    return binary(std::plus());
  if (name == "sub")
    return binary(std::minus());
  if (name == "mul")
    return binary(std::multiplies());
  if (name == "div")
    return binary(std::divides());
  if (name == "fma")
    return lanewise<Real, 3>(
        s, format, [](Real a, Real b, Real c) { return std::fma(a, b, c); });
  if (name == "min" || name == "max")
    return decodeExtremum<Real>(s, format);
  if (name == "copysign")
    return binary([](Real sign, Real x) { return std::copysign(x, sign); });
  if (name == "neg")
    return unary(std::negate());
  if (name == "abs")
    return unary([](Real x) { return std::abs(x); });
  if (name == "rcp")
    return unary([](Real x) { return 1 / x; });

  static const std::map<std::string_view, Real (*)(Real)> library = {
      {"sqrt", [](Real x) { return std::sqrt(x); }},
      {"rsqrt", [](Real x) { return 1 / std::sqrt(x); }},
      {"ex2", [](Real x) { return std::exp2(x); }},
      {"lg2", [](Real x) { return std::log2(x); }},
      {"tanh", [](Real x) { return std::tanh(x); }},
      {"sin", [](Real x) { return std::sin(x); }},
      {"cos", [](Real x) { return std::cos(x); }}};
  s.check(library.contains(name));
  return unary(library.at(name));
}

Action decodeArithmetic(Statement &s, Format format) {
  s.takeAny({"rn", "approx", "full"});
  Operand d = s.scalar();
  if (format.type == f64)
    return [d, formula = decodeFormula<double>(s, format)](Warp &warp) {
      warp.write(d, std::bit_cast<Lanes<uint64_t>>(formula(warp, 0)));
    };
  return [d, type = format.type,
          formula = decodeFormula<float>(s, format)](Warp &warp) {
    Lanes<uint32_t> bits = encode(formula(warp, 0), type);
    if (type.elements == 1) {
      warp.write32(d, bits);
      return;
    }
    auto pack = [&](uint64_t low, uint64_t high) {
      return low | high << type.bits;
    };
    warp.write(d, mapLanes(pack, bits, encode(formula(warp, 1), type)));
  };
}

Action decodeInfinityTest(Statement &s, Type type) {
  s.require({"infinite"});
  Operand d = s.scalar(), a = s.scalar();
  return [=](Warp &warp) {
    warp.write32(d, mapLanes([](double x) -> uint32_t { return std::isinf(x); },
                             warp.readReal<double>(a, type)));
  };
}

Action decodeComparison(Statement &s, Format format) {
  enum : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };
  // The position of a name is the set of outcomes for which it holds.
  constexpr std::array names = {"",    "lt",  "eq",  "le",  "gt",
                                "ne",  "ge",  "num", "nan", "ltu",
                                "equ", "leu", "gtu", "neu", "geu"};
  uint32_t accepted = 1;
  while (accepted < names.size() && !s.take(names[accepted]))
    ++accepted;
  s.check(accepted < names.size());

  auto compare = [accepted](double a, double b) -> uint32_t {
    uint32_t outcome = a < b    ? Less
                       : a == b ? Equal
                       : a > b  ? Greater
                                : Unordered;
    return (outcome & accepted) != 0;
  };
  auto results = s.pair();
  s.check(format.type.elements == 2 || results.second.kind == Operand::Sink);
  Operand a = s.scalar(), b = s.scalar();
  return [=](Warp &warp) {
    for (unsigned i = 0; i < format.type.elements; ++i) {
      auto read = [&](Operand operand) {
        if (format.type == f64)
          return format.read<double>(warp, operand, i);
        return mapLanes([](float x) -> double { return x; },
                        format.read<float>(warp, operand, i));
      };
      warp.write32(i == 0 ? results.first : results.second,
                   mapLanes(compare, read(a), read(b)));
    }
  };
}

} // namespace

Action sim::decodeFloat(Statement &s) {
  if (!s.isFloat())
    return {};
  Format format{s.takeType(), s.take("ftz")};
  s.check(!format.type.isFp8());
  if (s.name() == "testp")
    return decodeInfinityTest(s, format.type);
  return s.name() == "setp" ? decodeComparison(s, format)
                            : decodeArithmetic(s, format);
}
