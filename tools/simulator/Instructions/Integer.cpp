//===- Integer.cpp - Integer arithmetic, logic and comparison -------------===//
//
// Operands are extended to 64 bits as they are read and results are cut to size
// when they are next read, so one function serves every width.
//
//===----------------------------------------------------------------------===//

#include "Instructions/Decoders.h"
#include "Machine/Warp.h"

using namespace sim;

using Word = uint64_t;

/// `d = function(sources...)`, with a source for each of `types`.
template <typename Function, typename... Types>
static Action lanewise(Statement &s, Function function, Types... types) {
  Operand d = s.scalar();
  auto bind = [&](Type type) { return std::pair(s.scalar(), type); };
  return [d, function, sources = std::array{bind(types)...}](Warp &warp) {
    auto run = [&](const auto &...source) {
      return mapLanes([&](auto... x) -> Word { return function(x...); },
                      warp.read(source.first, source.second)...);
    };
    warp.write(d, std::apply(run, sources));
  };
}

static int64_t asSigned(Word x) { return static_cast<int64_t>(x); }

/// Flipping this bit makes an unsigned comparison right for `type`.
static Word orderBias(Type type) { return Word{type.isSigned()} << 63; }

static Word lowBits(Word count) {
  return count >= 64 ? ~Word{0} : (Word{1} << count) - 1;
}

static Word multiplyHigh(Word a, Word b, Type type) {
  auto widen = [&](Word x) {
    return static_cast<__uint128_t>(type.isSigned() ? __int128_t{asSigned(x)}
                                                    : __int128_t{x});
  };
  return static_cast<Word>((widen(a) * widen(b)) >> type.bits);
}

/// Division by zero does not trap; its result is unspecified.
static Word divide(Word a, Word b, Type type) {
  if (b == 0)
    return ~Word{0};
  if (!type.isSigned())
    return a / b;
  return asSigned(b) == -1 ? -a : asSigned(a) / asSigned(b);
}

static Word shiftRight(Word a, Word count, Type type) {
  if (type.isSigned())
    return asSigned(a) >> std::min<Word>(count, 63);
  return count < 64 ? a >> count : 0;
}

static Word extractField(Word a, Word position, Word length, Type type) {
  Word mask = lowBits(length & 0xff);
  Word field = shiftRight(a, position & 0xff, type) & mask;
  bool negative = type.isSigned() && (field & (mask ^ (mask >> 1))) != 0;
  return negative ? field | ~mask : field;
}

static Word insertField(Word field, Word into, Word position, Word length) {
  position &= 0xff;
  if (position >= 64)
    return into;
  Word mask = lowBits(length & 0xff) << position;
  return (into & ~mask) | ((field << position) & mask);
}

static Word permuteBytes(Word a, Word b, Word selectors) {
  Word bytes = a | b << 32, result = 0;
  for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
    Word byte = (bytes >> 8 * (selectors & 7)) & 0xff;
    bool replicatesSign = (selectors & 8) != 0;
    result |= (replicatesSign ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

static Action decodeMultiply(Statement &s, Type t) {
  std::string_view part = s.takeAny({"lo", "hi", "wide"});
  s.check(!part.empty());
  if (s.name() == "mul" && part == "hi")
    return lanewise(
        s, [t](Word a, Word b) { return multiplyHigh(a, b, t); }, t, t);
  if (s.name() == "mul")
    return lanewise(s, std::multiplies(), t, t);
  s.check(part != "hi");
  return lanewise(
      s, [](Word a, Word b, Word c) { return a * b + c; }, t, t, u64);
}

static Action decodeArithmetic(Statement &s, Type t) {
  std::string_view name = s.name();
  Word bias = orderBias(t);
  if (name == "add")
    return lanewise(s, std::plus(), t, t);
  if (name == "sub")
    return lanewise(s, std::minus(), t, t);
  if (name == "mul" || name == "mad")
    return decodeMultiply(s, t);
  if (name == "div")
    return lanewise(s, [t](Word a, Word b) { return divide(a, b, t); }, t, t);
  if (name == "rem")
    return lanewise(
        s, [t](Word a, Word b) { return a - divide(a, b, t) * b; }, t, t);
  if (name == "neg")
    return lanewise(s, std::negate(), t);
  if (name == "abs")
    return lanewise(s, [](Word a) { return asSigned(a) < 0 ? -a : a; }, t);
  if (name != "min" && name != "max")
    return {};
  // The maximum is the minimum in the opposite order.
  Word order = name == "min" ? bias : ~bias;
  Word floor = s.take("relu") ? bias : 0;
  auto pick = [=](Word a, Word b) {
    Word picked = std::min(a ^ order, b ^ order) ^ order;
    return (picked & floor) != 0 ? 0 : picked;
  };
  return lanewise(s, pick, t, t);
}

/// Two 16-bit numbers in each register.
static Action decodePacked(Statement &s, Type t) {
  bool adds = s.name() == "add", takesLeast = s.name() == "min";
  s.check(adds || takesLeast || s.name() == "max");
  s.needsHopper();
  auto both = [=](Word a, Word b) {
    Word result = 0, bias = t.isSigned() ? 0x8000 : 0;
    for (unsigned shift : {0, 16}) {
      Word x = a >> shift & 0xffff, y = b >> shift & 0xffff;
      Word picked = ((x ^ bias) < (y ^ bias)) == takesLeast ? x : y;
      result |= ((adds ? x + y : picked) & 0xffff) << shift;
    }
    return result;
  };
  return lanewise(s, both, u32, u32);
}

static Action decodeFunnelShift(Statement &s) {
  bool left = s.take("l"), clamps = s.take("clamp");
  s.check((left || s.take("r")) && (clamps || s.take("wrap")));
  auto shift = [=](Word low, Word high, Word count) {
    count = clamps ? std::min<Word>(count, 32) : count % 32;
    return (low | high << 32) >> (left ? 32 - count : count);
  };
  return lanewise(s, shift, u32, u32, u32);
}

static Action decodeBitwise(Statement &s, Type t) {
  std::string_view name = s.name();
  if (name == "and")
    return lanewise(s, std::bit_and(), t, t);
  if (name == "or")
    return lanewise(s, std::bit_or(), t, t);
  if (name == "xor")
    return lanewise(s, std::bit_xor(), t, t);
  if (name == "not")
    return lanewise(s, std::bit_not(), t);
  if (name == "shl")
    return lanewise(
        s, [](Word a, Word n) { return n < 64 ? a << n : 0; }, t, u32);
  if (name == "shr")
    return lanewise(
        s, [t](Word a, Word n) { return shiftRight(a, n, t); }, t, u32);
  if (name == "shf")
    return decodeFunnelShift(s);
  if (name == "bfe")
    return lanewise(
        s, [t](Word a, Word at, Word n) { return extractField(a, at, n, t); },
        t, u32, u32);
  if (name == "bfi")
    return lanewise(s, insertField, t, t, u32, u32);
  if (name == "prmt")
    return lanewise(s, permuteBytes, u32, u32, u32);
  if (name == "popc")
    return lanewise(s, [](Word a) { return std::popcount(a); }, t);
  if (name == "clz")
    return lanewise(s, [t](Word a) { return t.bits - std::bit_width(a); }, t);
  return {};
}

static Action decodeComparison(Statement &s, Type t) {
  bool less = !s.takeAny({"lt", "lo"}).empty();
  bool greater = !s.takeAny({"gt", "hi"}).empty();
  bool equal = s.take("eq");
  if (!s.takeAny({"le", "ls"}).empty())
    less = equal = true;
  if (!s.takeAny({"ge", "hs"}).empty())
    greater = equal = true;
  if (s.take("ne"))
    less = greater = true;
  s.check(less || equal || greater);
  auto compare = [=, bias = orderBias(t)](Word a, Word b) {
    bool unequal = (a ^ bias) < (b ^ bias) ? less : greater;
    return a == b ? equal : unequal;
  };
  return lanewise(s, compare, t, t);
}

Action sim::decodeInteger(Statement &s) {
  Type type = s.takeType();
  s.check(type.isInteger());
  if (type.elements == 2)
    return decodePacked(s, type);
  if (s.name() == "setp")
    return decodeComparison(s, type);
  if (Action action = decodeArithmetic(s, type))
    return action;
  return decodeBitwise(s, type);
}
