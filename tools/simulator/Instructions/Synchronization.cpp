//===- Synchronization.cpp - Barriers, fences and setmaxnreg --------------===//

#include "Instructions/Decoders.h"
#include "Machine/Addressing.h"
#include "Machine/Block.h"
#include "PTX/Fault.h"

using namespace sim;

static Action decodeBarrier(Statement &s) {
  if (s.take("warp")) {
    s.require({"sync"});
    s.setCollective(s.scalar());
    return [](Warp &warp) { warp.synchronizeLanes(); };
  }
  s.ignore({"cta", "aligned"});
  s.setCollective();
  bool waits = s.take("sync");
  s.check(waits || s.take("arrive"));
  Operand id = s.scalar();
  Operand threads = s.hasArgument() || !waits ? s.scalar() : Operand();
  return [=](Warp &warp) {
    std::optional<uint64_t> count;
    if (threads.kind != Operand::Sink)
      count = warp.readUniform(threads, u32);
    warp.block.arrive(warp, warp.readUniform(id, u32), count, waits);
  };
}

static Lanes<uint64_t> mbarrierAddresses(Warp &warp, const Address &address) {
  return resolveIn(Space::Shared, warp, address, sizeof(uint64_t)).addresses;
}

/// Calls `function(warp, mbarrier, value)` for each active lane.
template <typename Function>
static Action
onMBarrier(Address address, Operand value, Function function,
           MBarrier &(Block::*get)(Warp &, uint64_t) = &Block::findMBarrier) {
  return [=](Warp &warp) {
    Lanes<uint64_t> addresses = mbarrierAddresses(warp, address);
    Lanes<uint32_t> values = warp.read32(value);
    forEachLane(warp.active, [&](unsigned lane) {
      function(warp, (warp.block.*get)(warp, addresses[lane]), values[lane]);
    });
  };
}

static Action decodeArrive(Statement &s, Space space) {
  bool expectsBytes = s.take("expect_tx");
  s.scalar(); // The state, which only the waits without a parity can use.
  Address address = s.address(space);
  Operand value =
      expectsBytes || s.hasArgument() ? s.scalar() : Operand::immediate(1);
  return [=](Warp &warp) {
    Lanes<uint64_t> addresses = mbarrierAddresses(warp, address);
    Lanes<uint32_t> values = warp.read32(value);
    Lanes<MBarrier *> mbarriers{};
    forEachLane(warp.active, [&](unsigned lane) {
      mbarriers[lane] = &warp.block.findMBarrier(warp, addresses[lane]);
    });
    Clock released = warp.release();
    forEachLane(warp.active, [&](unsigned lane) {
      if (expectsBytes)
        mbarriers[lane]->expectBytes(values[lane]);
      mbarriers[lane]->arrive(expectsBytes ? 1 : values[lane], released);
    });
  };
}

/// The wait gives up once, to exercise the loop around it, and then sleeps, so
/// that a phase that never ends is a deadlock.
static Action decodeTryWait(Statement &s, Space space) {
  s.require({"parity"});
  Operand d = s.scalar();
  Address address = s.address(space);
  Operand parity = s.scalar();
  if (s.hasArgument())
    s.scalar(); // A time limit.
  return [=](Warp &warp) {
    Lanes<uint64_t> addresses = mbarrierAddresses(warp, address);
    Lanes<uint32_t> parities = warp.read32(parity), over{};
    bool anyOver = false;
    forEachLane(warp.active, [&](unsigned lane) {
      MBarrier &mbarrier = warp.block.findMBarrier(warp, addresses[lane]);
      over[lane] = mbarrier.tryWait((parities[lane] & 1) != 0, warp.clock);
      anyOver |= over[lane] != 0;
    });
    if (!anyOver && warp.timedOut) {
      warp.stall();
      return;
    }
    warp.timedOut = !anyOver;
    warp.write32(d, over);
  };
}

static Action decodeMBarrier(Statement &s) {
  s.require({"b64"});
  s.ignore({"release", "acquire", "cta", "cluster"});
  Space space = s.takeSpace();
  if (s.take("arrive"))
    return decodeArrive(s, space);
  if (s.take("try_wait"))
    return decodeTryWait(s, space);
  Address address = s.address(space);
  if (s.take("inval"))
    return onMBarrier(address, Operand(),
                      [](Warp &, MBarrier &m, uint32_t) { m.invalidate(); });
  if (s.take("expect_tx")) {
    s.ignore({"relaxed"});
    return onMBarrier(address, s.scalar(), [](Warp &, MBarrier &m, uint32_t n) {
      m.expectBytes(n);
    });
  }
  s.require({"init"});
  return onMBarrier(
      address, s.scalar(),
      [](Warp &, MBarrier &m, uint32_t count) { m.initialize(count); },
      &Block::createMBarrier);
}

static Action decodeFence(Statement &s) {
  s.needsHopper();
  if (s.take("mbarrier_init")) {
    s.require({"release", "cluster"});
    return [](Warp &) {};
  }
  s.require({"proxy", "async"});
  s.check(s.takeSpace() != Space::Global);
  return [](Warp &warp) {
    warp.clock.fenceProxy();
    warp.tick();
  };
}

/// Warps trade registers through a pool that starts empty.
static Action decodeSetMaxRegisters(Statement &s) {
  s.needsExactlyHopper();
  s.require({"sync", "aligned", "u32"});
  s.setCollective();
  bool grows = s.take("inc");
  s.check(grows || s.take("dec"));
  uint64_t wanted = s.constant();
  if (wanted < 24 || wanted > 256 || wanted % 8 != 0)
    fail("setmaxnreg takes a multiple of 8 from 24 to 256, not {}", wanted);
  return [=](Warp &warp) {
    if (grows ? wanted < warp.registerBudget : wanted > warp.registerBudget)
      fail("cannot go from {} registers to {}", warp.registerBudget, wanted);
    uint32_t available = warp.block.spareRegisters + warp.registerBudget;
    if (wanted > available) {
      warp.stall();
      return;
    }
    warp.block.spareRegisters = available - wanted;
    warp.registerBudget = wanted;
  };
}

Action sim::decodeSynchronization(Statement &s) {
  if (s.name() == "bar" || s.name() == "barrier")
    return decodeBarrier(s);
  if (s.name() == "mbarrier")
    return decodeMBarrier(s);
  if (s.name() == "fence")
    return decodeFence(s);
  if (s.name() == "setmaxnreg")
    return decodeSetMaxRegisters(s);
  if (s.name() == "trap")
    return [](Warp &) { fail("the kernel trapped"); };
  return {};
}
