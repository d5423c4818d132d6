//===- Collective.cpp - Shuffles, votes and elections ---------------------===//

#include "Instructions/Decoders.h"
#include "Machine/Warp.h"
#include "PTX/Fault.h"

using namespace sim;

namespace {
enum class Shuffle : uint8_t { Up, Down, Butterfly, Index };
} // namespace

/// The lane that `lane` reads, or nothing if that is outside its segment.
static std::optional<unsigned> sourceLane(Shuffle mode, int lane, uint32_t b,
                                          uint32_t c) {
  int distance = static_cast<int>(b & 31);
  int segment = static_cast<int>((c >> 8) & 31);
  int first = lane & segment;
  int bound = first | (static_cast<int>(c & 31) & ~segment);
  int source = mode == Shuffle::Up          ? lane - distance
               : mode == Shuffle::Down      ? lane + distance
               : mode == Shuffle::Butterfly ? lane ^ distance
                                            : first | (distance & ~segment);
  if (mode == Shuffle::Up ? source < bound : source > bound)
    return std::nullopt;
  return source;
}

static Action decodeShuffle(Statement &s) {
  s.require({"sync", "b32"});
  Shuffle mode = s.take("up")     ? Shuffle::Up
                 : s.take("down") ? Shuffle::Down
                 : s.take("bfly") ? Shuffle::Butterfly
                                  : Shuffle::Index;
  s.check(mode != Shuffle::Index || s.take("idx"));
  auto results = s.pair();
  Operand a = s.scalar(), b = s.scalar(), c = s.scalar();
  s.setCollective(s.scalar());
  return [=](Warp &warp) {
    Lanes<uint32_t> values = warp.read32(a), bs = warp.read32(b),
                    cs = warp.read32(c), shuffled{}, inRange{};
    forEachLane(warp.active, [&](unsigned lane) {
      auto source =
          sourceLane(mode, static_cast<int>(lane), bs[lane], cs[lane]);
      unsigned from = source.value_or(lane);
      if ((warp.active >> from & 1) == 0)
        fail("lane {} reads lane {}, which takes no part", lane, from);
      shuffled[lane] = values[from];
      inRange[lane] = source.has_value();
    });
    warp.write32(results.first, shuffled);
    warp.write32(results.second, inRange);
  };
}

static void broadcast(Warp &warp, Operand d, uint32_t value) {
  warp.write32(d, warp.read32(Operand::immediate(value)));
}

static Action decodeVote(Statement &s) {
  s.require({"sync"});
  bool all = s.take("all"), ballot = s.take("ballot");
  s.check((all || ballot || s.take("any")) && s.take(ballot ? "b32" : "pred"));
  Operand d = s.scalar(), p = s.scalar();
  s.setCollective(s.scalar());
  return [=](Warp &warp) {
    LaneMask ayes = warp.readPredicate(p) & warp.active;
    bool carried = all ? ayes == warp.active : ayes != 0;
    broadcast(warp, d, ballot ? ayes : carried);
  };
}

static Action decodeElect(Statement &s) {
  s.needsHopper();
  s.require({"sync"});
  auto results = s.pair();
  s.setCollective(s.scalar());
  return [=](Warp &warp) {
    unsigned leader = std::countr_zero(warp.active);
    Lanes<uint32_t> elected{};
    elected[leader] = 1;
    broadcast(warp, results.first, leader);
    warp.write32(results.second, elected);
  };
}

Action sim::decodeCollective(Statement &s) {
  if (s.name() == "shfl")
    return decodeShuffle(s);
  if (s.name() == "vote")
    return decodeVote(s);
  if (s.name() == "elect")
    return decodeElect(s);
  return {};
}
