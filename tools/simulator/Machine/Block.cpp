//===- Block.cpp - The warps of a block and what they share ---------------===//

#include "Machine/Block.h"

#include "PTX/Fault.h"

#include <random>

using namespace sim;

constexpr unsigned namedBarrierCount = 16, mbarrierSize = 8;

static size_t countWarps(const Launch &launch) {
  return (launch.threads.count() + warpSize - 1) / warpSize;
}

Block::Block(Launch &launch)
    : launch(launch),
      shared(launch.kernel.staticSharedBytes + launch.dynamicSharedBytes) {
  RegisterRow notANumber;
  notANumber.fill(~0U);
  registers.assign(countWarps(launch) * launch.kernel.registerRows, notANumber);
}

void Block::reset(Dim3 position) {
  shared.reset();
  namedBarriers.clear();
  mbarriers.clear();
  warps.clear();
  spareRegisters = 0;

  size_t rowCount = launch.kernel.registerRows;
  for (size_t index = 0; index < countWarps(launch); ++index) {
    auto rows = std::span(registers).subspan(index * rowCount, rowCount);
    size_t first = index * warpSize;
    size_t lanes = std::min<size_t>(launch.threads.count() - first, warpSize);
    for (unsigned lane = 0; lane < lanes; ++lane) {
      auto row = rows.begin(); // In the order of `specialRegisters`.
      for (Dim3 dim : {launch.threads.coordinates(first + lane), launch.threads,
                       position, launch.grid})
        for (uint32_t value : {dim.x, dim.y, dim.z})
          (*row++)[lane] = value;
      (*row)[lane] = lane;
    }
    warps.emplace_back(*this, index, allLanes >> (warpSize - lanes), rows);
  }
}

void Block::run(Dim3 position, uint32_t seed) {
  reset(position);
  std::minstd_rand random(seed);
  std::vector<Warp *> order;
  order.reserve(warps.size());
  for (Warp &warp : warps)
    order.push_back(&warp);

  // Each warp runs as far ahead as it can, which is the hardest case for
  // barriers whose phases might overtake one another.
  for (bool moved = true; moved;) {
    moved = false;
    std::shuffle(order.begin(), order.end(), random);
    for (Warp *warp : order)
      moved |= warp->run();
    // A warp that has exited no longer holds up a barrier of the whole block.
    for (auto &[id, barrier] : namedBarriers)
      releaseIfFull(barrier);
  }
  checkEnd();
}

void Block::checkEnd() const {
  std::string waits;
  for (const Warp &warp : warps)
    waits += warp.describeWait();
  if (!waits.empty())
    fail("deadlock:{}", waits);
  for (const Warp &warp : warps)
    if (!warp.tensorStores.empty())
      fail("warp {} exits before a wait for its TMA store", warp.index);
  for (const auto &[address, mbarrier] : mbarriers)
    if (mbarrier.hasLoadsInFlight())
      fail("exits before a wait for the TMA load on the mbarrier at offset {}",
           address - sharedBase);
}

void Block::arrive(Warp &warp, uint64_t id, std::optional<uint64_t> threads,
                   bool waits) {
  if (id >= namedBarrierCount)
    fail("there is no barrier {}", id);
  if (threads && (*threads == 0 || *threads % warpSize != 0))
    fail("a barrier cannot count {} threads", *threads);
  NamedBarrier &barrier = namedBarriers[id];
  uint32_t bit = 1U << warp.index;
  if ((barrier.arrived & bit) != 0)
    fail("the warp arrives at barrier {} twice before it is full", id);
  uint64_t all = warps.size() * warpSize;
  if (barrier.arrived != 0 &&
      barrier.threads.value_or(all) != threads.value_or(all))
    fail("warps disagree on the thread count of barrier {}", id);

  barrier.threads = threads;
  barrier.arrived |= bit;
  barrier.waiting |= waits ? bit : 0;
  barrier.clock.learn(warp.release());
  if (waits)
    warp.synchronizeLanes();
  warp.asleep = waits;
  releaseIfFull(barrier);
}

void Block::releaseIfFull(NamedBarrier &barrier) {
  uint64_t running =
      warps.size() - std::ranges::count_if(warps, &Warp::hasExited);
  uint64_t arrived = uint64_t{warpSize} * std::popcount(barrier.arrived);
  if (arrived < barrier.threads.value_or(running * warpSize))
    return;
  for (Warp &warp : warps) {
    if ((barrier.waiting >> warp.index & 1) == 0)
      continue;
    warp.clock.learn(barrier.clock);
    warp.asleep = false;
  }
  barrier = {};
}

// Initialisation counts as a write and every use as a read, so that a use must
// be ordered after it.
MBarrier &Block::createMBarrier(Warp &warp, uint64_t address) {
  shared.write(address, mbarrierSize, warp.access(), warp.clock);
  if (!mbarriers.contains(address) && mbarriers.size() == Agent::perKind)
    fail("no more than {} mbarriers are simulated", mbarriers.size());
  Agent loads{Agent::TensorLoad, static_cast<uint8_t>(mbarriers.size())};
  return mbarriers.try_emplace(address, loads).first->second;
}

MBarrier &Block::findMBarrier(Warp &warp, uint64_t address) {
  auto found = mbarriers.find(address);
  if (found == mbarriers.end() || !found->second.isValid())
    fail("no mbarrier is initialised at offset {} of shared memory",
         static_cast<int64_t>(address - sharedBase));
  shared.read(address, mbarrierSize, warp.access(), warp.clock);
  return found->second;
}
