//===- Memory.cpp - Loads, stores and atomics -----------------------------===//

#include "Instructions/Decoders.h"
#include "Machine/Addressing.h"
#include "Machine/Warp.h"

#include <cstring>

using namespace sim;

namespace {
/// What one lane moves: `count` elements of `type`.
struct Shape {
  Type type;
  unsigned count;

  unsigned bytes() const { return type.bytes() * count; }
};
} // namespace

static Shape takeShape(Statement &s) {
  s.ignore({"volatile", "nc", "ca", "cg", "cs", "wb", "wt", "L1::no_allocate",
            "L1::evict_first", "L1::evict_last", "L2::128B", "L2::256B"});
  unsigned count = s.take("v4") ? 4 : s.take("v2") ? 2 : 1;
  Shape shape{s.takeType(), count};
  s.check(shape.bytes() >= 1 && shape.bytes() <= SharedMemory::chunkSize);
  return shape;
}

/// A memcpy of 1, 2, 4 or 8 bytes that needs no call.
static void copyElement(void *to, const void *from, unsigned size) {
  if (size == 4)
    std::memcpy(to, from, 4);
  else if (size == 2)
    std::memcpy(to, from, 2);
  else if (size == 8)
    std::memcpy(to, from, 8);
  else
    std::memcpy(to, from, 1);
}

static Lanes<std::byte *> locateAll(Warp &warp, const Address &address,
                                    unsigned size, Direction direction) {
  Request request = resolve(warp, address, size);
  Lanes<std::byte *> bytes{};
  forEachLane(warp.active, [&](unsigned lane) {
    bytes[lane] = locate(warp, request, lane, direction);
  });
  count(warp, request);
  return bytes;
}

static Action decodeLoad(Statement &s) {
  Shape shape = takeShape(s);
  std::vector<Operand> results = s.vector(shape.count);
  Address address = s.address(s.takeSpace());
  return [=](Warp &warp) {
    auto bytes = locateAll(warp, address, shape.bytes(), Direction::Read);
    size_t size = shape.type.bytes();
    for (size_t i = 0; i < shape.count; ++i) {
      Lanes<uint64_t> values{};
      forEachLane(warp.active, [&](unsigned lane) {
        copyElement(&values[lane], bytes[lane] + i * size, size);
      });
      warp.write(results[i], extend(values, shape.type));
    }
  };
}

static Action decodeStore(Statement &s) {
  Shape shape = takeShape(s);
  Address address = s.address(s.takeSpace());
  std::vector<Operand> sources = s.vector(shape.count);
  return [=](Warp &warp) {
    auto bytes = locateAll(warp, address, shape.bytes(), Direction::Write);
    size_t size = shape.type.bytes();
    for (size_t i = 0; i < shape.count; ++i) {
      Lanes<uint64_t> values = warp.read(sources[i], u64);
      forEachLane(warp.active, [&](unsigned lane) {
        copyElement(bytes[lane] + i * size, &values[lane], size);
      });
    }
  };
}

/// Counters in global memory, such as the next tile of a persistent kernel.
static Action decodeAtomicAdd(Statement &s) {
  s.require({"add", "global"});
  s.ignore({"relaxed", "gpu", "sys"});
  Type type = s.takeType();
  s.check(type.isInteger() && type.bits >= 32);
  Operand d = s.scalar();
  Address address = s.address(Space::Global);
  Operand b = s.scalar();
  return [=](Warp &warp) {
    auto bytes = locateAll(warp, address, type.bytes(), Direction::Write);
    Lanes<uint64_t> old{}, sums = warp.read(b, type);
    forEachLane(warp.active, [&](unsigned lane) {
      copyElement(&old[lane], bytes[lane], type.bytes());
      sums[lane] += old[lane];
      copyElement(bytes[lane], &sums[lane], type.bytes());
    });
    warp.write(d, old);
  };
}

static Action decodePrefetch(Statement &s) {
  s.check(!s.takeAny({"tensormap", "L1", "L2"}).empty());
  s.address(s.takeSpace());
  return [](Warp &) {};
}

Action sim::decodeMemory(Statement &s) {
  if (s.name() == "ld")
    return decodeLoad(s);
  if (s.name() == "st")
    return decodeStore(s);
  if (s.name() == "atom")
    return decodeAtomicAdd(s);
  if (s.name() == "prefetch")
    return decodePrefetch(s);
  return {};
}
