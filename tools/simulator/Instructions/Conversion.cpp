//===- Conversion.cpp - cvt -----------------------------------------------===//

#include "Instructions/Decoders.h"
#include "Instructions/Fp8.h"
#include "Machine/Warp.h"

#include <cmath>

using namespace sim;

/// Narrows so that a second rounding, to 16 bits, gives what one would have.
static float roundToOdd(double value) {
  auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value))
    return nearest;
  auto bits = std::bit_cast<uint32_t>(nearest);
  uint32_t truncated = std::abs(nearest) > std::abs(value) ? bits - 1 : bits;
  return std::bit_cast<float>(truncated | 1);
}

static void writeReal(Warp &warp, Operand d, Type type,
                      const Lanes<double> &values) {
  if (type == f64)
    warp.write(d, std::bit_cast<Lanes<uint64_t>>(values));
  else if (type == f32)
    warp.write32(
        d, encode(mapLanes([](double x) -> float { return x; }, values), type));
  else
    warp.write32(d, encode(mapLanes(roundToOdd, values), type));
}

static uint64_t saturate(double value, Type type) {
  uint64_t largest = type.mask() >> (type.isSigned() ? 1 : 0);
  uint64_t smallest = type.isSigned() ? ~largest : 0;
  if (std::isnan(value))
    return 0;
  if (value >= static_cast<double>(largest))
    return largest;
  if (value <= static_cast<double>(static_cast<int64_t>(smallest)))
    return smallest;
  return value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value))
                   : static_cast<uint64_t>(value);
}

static Action fromInteger(Statement &s, Operand d, Type to, Type from) {
  Operand a = s.scalar();
  if (to.isInteger())
    return [=](Warp &warp) { warp.write(d, extend(warp.read(a, from), to)); };
  s.require({"rn"});
  // Straight to float where that is the result: by double would round twice.
  auto convert = [=](auto x) -> double {
    return to == f32 ? static_cast<float>(x) : static_cast<double>(x);
  };
  return [=](Warp &warp) {
    Lanes<uint64_t> bits = warp.read(a, from);
    writeReal(warp, d, to,
              from.isSigned()
                  ? mapLanes(convert, std::bit_cast<Lanes<int64_t>>(bits))
                  : mapLanes(convert, bits));
  };
}

static Action toPackedPair(Statement &s, Operand d, Type to) {
  s.require({"rn"});
  Operand high = s.scalar(), low = s.scalar();
  return [=](Warp &warp) {
    auto half = [&](Operand x) {
      return encode(warp.readReal<float>(x, f32), to);
    };
    warp.write32(d, mapLanes([](uint32_t h, uint32_t l) { return h << 16 | l; },
                             half(high), half(low)));
  };
}

static Action toFp8Pair(Statement &s, Operand d, Type to, Type from) {
  s.require({"rn", "satfinite"});
  bool isPacked = from == Type{Type::Float, 16, 2};
  s.check(isPacked || from == f32);
  Operand high = s.scalar(), low = isPacked ? high : s.scalar();
  return [=](Warp &warp) {
    auto pack = [&](float h, float l) -> uint32_t {
      return toFp8(h, to) << 8 | toFp8(l, to);
    };
    warp.write32(d, mapLanes(pack, warp.readReal<float>(high, from, isPacked),
                             warp.readReal<float>(low, from)));
  };
}

static Action fromFp8Pair(Statement &s, Operand d, Type to, Type from) {
  s.require({"rn"});
  s.check(to == Type{Type::Float, 16, 2});
  auto widen = [=](uint32_t pair) {
    return uint32_t{toF16(fromFp8(pair >> 8, from))} << 16 |
           toF16(fromFp8(pair, from));
  };
  return [=, a = s.scalar()](Warp &warp) {
    warp.write32(d, mapLanes(widen, warp.read32(a)));
  };
}

static Action toTensorFloat(Statement &s, Operand d) {
  bool tiesAway = s.take("rna");
  s.check(tiesAway || s.take("rn"));
  auto round = [=](uint32_t bits) {
    uint32_t half = tiesAway ? 0x1000 : 0xfff + ((bits >> 13) & 1);
    bool isNaN = std::isnan(std::bit_cast<float>(bits));
    return (isNaN ? 0x7fffffff : bits + half) & tf32Mask;
  };
  return [=, a = s.scalar()](Warp &warp) {
    warp.write32(d, mapLanes(round, warp.read32(a)));
  };
}

static Action fromReal(Statement &s, Operand d, Type to, Type from) {
  double (*round)(double) = nullptr;
  if (s.take("rni"))
    round = [](double x) { return std::nearbyint(x); };
  else if (s.take("rzi"))
    round = [](double x) { return std::trunc(x); };
  else if (s.take("rmi"))
    round = [](double x) { return std::floor(x); };
  else if (s.take("rpi"))
    round = [](double x) { return std::ceil(x); };
  else
    s.ignore({"rn"});
  s.check(round != nullptr || !to.isInteger());
  return [=, a = s.scalar()](Warp &warp) {
    Lanes<double> values = warp.readReal<double>(a, from);
    if (round != nullptr)
      values = mapLanes(round, values);
    if (to.isInteger())
      warp.write(d,
                 mapLanes([&](double x) { return saturate(x, to); }, values));
    else
      writeReal(warp, d, to, values);
  };
}

Action sim::decodeConversion(Statement &s) {
  if (s.name() != "cvt")
    return {};
  Type to = s.takeType(), from = s.takeType();
  Operand d = s.scalar();
  if (to.isFp8() || from.isFp8()) {
    s.needsChip(89);
    s.check(to.elements == 2 && (!from.isFp8() || from.elements == 2));
    return (to.isFp8() ? toFp8Pair : fromFp8Pair)(s, d, to, from);
  }
  if (to == tf32 || to.elements == 2) {
    s.check(from == f32);
    return to == tf32 ? toTensorFloat(s, d) : toPackedPair(s, d, to);
  }
  s.check(from.elements == 1);
  return from.isInteger() ? fromInteger(s, d, to, from)
                          : fromReal(s, d, to, from);
}
