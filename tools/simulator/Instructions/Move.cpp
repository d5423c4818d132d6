//===- Move.cpp - Moves, packing, selection and address casts -------------===//

#include "Instructions/Decoders.h"
#include "Machine/Addressing.h"
#include "Machine/Warp.h"

using namespace sim;

static Action pack(Operand d, const std::vector<Operand> &parts, Type part) {
  return [=](Warp &warp) {
    Lanes<uint64_t> whole{};
    for (size_t i = 0; i < parts.size(); ++i)
      whole = mapLanes(
          [&](uint64_t low, uint64_t x) { return low | x << i * part.bits; },
          whole, warp.read(parts[i], part));
    warp.write(d, whole);
  };
}

static Action unpack(const std::vector<Operand> &parts, Operand a, Type part) {
  return [=](Warp &warp) {
    Lanes<uint64_t> whole = warp.read(a, u64);
    for (size_t i = 0; i < parts.size(); ++i)
      warp.write(
          parts[i],
          mapLanes([&](uint64_t x) { return x >> i * part.bits; }, whole));
  };
}

static Action decodeMov(Statement &s) {
  Type type = s.takeType();
  const Argument &to = s.argument(), &from = s.argument();
  unsigned parts = to.items.size() * from.items.size();
  s.check(!to.isAddress && !from.isAddress && parts <= type.bits &&
          (to.items.size() == 1 || from.items.size() == 1));
  Operand d = to.items.front(), a = from.items.front();
  Type part{Type::Unsigned, type.bits / parts};
  if (from.items.size() > 1)
    return pack(d, from.items, part);
  if (to.items.size() > 1)
    return unpack(to.items, a, part);

  s.setKind(Instruction::Move);
  if (type.bits == 64)
    return [=](Warp &warp) { warp.write(d, warp.read(a, u64)); };
  return [=](Warp &warp) { warp.write32(d, warp.read32(a)); };
}

static Action decodeSelect(Statement &s) {
  Type type = s.takeType();
  Operand d = s.scalar(), a = s.scalar(), b = s.scalar(), p = s.scalar();
  auto select = [](auto x, auto y, auto holds) { return holds & 1 ? x : y; };
  if (type.bits == 64)
    return [=](Warp &warp) {
      warp.write(d, mapLanes(select, warp.read(a, u64), warp.read(b, u64),
                             warp.read32(p)));
    };
  return [=](Warp &warp) {
    warp.write32(
        d, mapLanes(select, warp.read32(a), warp.read32(b), warp.read32(p)));
  };
}

static Action decodeAddressCast(Statement &s) {
  s.require({"u64"});
  uint64_t window = windowOf(s.takeSpace());
  uint64_t change = s.take("to") ? -window : window;
  Operand d = s.scalar(), a = s.scalar();
  return [=](Warp &warp) {
    warp.write(
        d, mapLanes([&](uint64_t x) { return x + change; }, warp.read(a, u64)));
  };
}

Action sim::decodeMove(Statement &s) {
  if (s.name() == "mov")
    return decodeMov(s);
  if (s.name() == "selp")
    return decodeSelect(s);
  if (s.name() == "cvta")
    return decodeAddressCast(s);
  return {};
}
