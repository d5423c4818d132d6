//===- Copy.cpp - cp.async, and the groups of asynchronous copies ---------===//

#include "Instructions/Decoders.h"
#include "Machine/Addressing.h"
#include "Machine/Block.h"
#include "PTX/Fault.h"

#include <cstring>

using namespace sim;

/// Copies `sourceSizes` bytes and fills the rest of `size` with zeros.
static void startCopy(Warp &warp, const Address &to, const Address &from,
                      unsigned size, const Lanes<uint32_t> &sourceSizes) {
  Request write = resolve(warp, to, size), read = resolve(warp, from, size);
  Access access = warp.access(warp.copies.nextEvent());
  Lanes<std::byte *> destinations{}, sources{};
  forEachLane(warp.active, [&](unsigned lane) {
    if (sourceSizes[lane] > size)
      fail("a source size of {} exceeds the copy's {}", sourceSizes[lane],
           size);
    access.lane = lane;
    destinations[lane] = warp.block.shared.write(write.addresses[lane], size,
                                                 access, warp.clock);
    if (sourceSizes[lane] == 0) {
      read.lanes &= ~(1U << lane);
      return;
    }
    checkAlignment(read.addresses[lane], size);
    sources[lane] =
        warp.block.launch.memory.find(read.addresses[lane], sourceSizes[lane]);
  });
  count(warp, write);
  count(warp, read);
  warp.copies.push(warp.active, [=](unsigned lane) {
    std::memset(destinations[lane], 0, size);
    std::copy_n(sources[lane], sourceSizes[lane], destinations[lane]);
  });
}

static Action decodeCopyToShared(Statement &s) {
  s.check(s.takeSpace() == Space::Shared && s.takeSpace() == Space::Global);
  s.ignore({"L2::128B", "L2::256B"});
  Address to = s.address(Space::Shared), from = s.address(Space::Global);
  uint64_t size = s.constant();
  s.check(s.take("ca") ? size == 4 || size == 8 || size == 16
                       : s.take("cg") && size == 16);
  Operand sourceSize = s.hasArgument() ? s.scalar() : Operand::immediate(size);
  return [=](Warp &warp) {
    startCopy(warp, to, from, size, warp.read32(sourceSize));
  };
}

static Action decodeGroup(Statement &s, AsyncQueue Warp::*queue) {
  if (s.take("commit_group"))
    return [=](Warp &warp) { (warp.*queue).commit(warp.active); };
  bool all = s.take("wait_all");
  if (!all && !s.take("wait_group"))
    return {};
  return [=, kept = all ? 0 : s.constant()](Warp &warp) {
    if (all)
      (warp.*queue).commit(warp.active);
    warp.clock.learn((warp.*queue).wait(warp.active, kept));
  };
}

Action sim::decodeCopy(Statement &s) {
  if (s.name() != "cp")
    return {};
  s.require({"async"});
  if (!s.take("bulk")) {
    Action group = decodeGroup(s, &Warp::copies);
    return group ? group : decodeCopyToShared(s);
  }
  s.needsHopper();
  if (s.take("tensor"))
    return decodeTensorCopy(s);
  s.ignore({"read"});
  Action group = decodeGroup(s, &Warp::tensorStores);
  s.check(group != nullptr);
  return group;
}
