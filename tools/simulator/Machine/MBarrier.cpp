//===- MBarrier.cpp - A barrier in shared memory --------------------------===//

#include "Machine/MBarrier.h"

#include "PTX/Fault.h"

using namespace sim;

/// Of both arrivals and bytes.
constexpr int64_t largestCount = (1 << 20) - 1;

void MBarrier::initialize(uint64_t count) {
  if (count == 0 || count > largestCount)
    fail("an mbarrier cannot count {} arrivals", count);
  invalidate();
  arrivalsPerPhase = missingArrivals = count;
}

void MBarrier::invalidate() {
  if (hasLoadsInFlight())
    fail("the mbarrier has a TMA load that nothing has waited for");
  arrivalsPerPhase = 0;
  missingBytes = 0;
  currentParity = false;
  gathered = released = {};
}

void MBarrier::expectBytes(uint64_t bytes) {
  missingBytes += static_cast<int64_t>(bytes);
  if (missingBytes > largestCount)
    fail("an mbarrier cannot expect {} bytes", missingBytes);
}

void MBarrier::arrive(uint64_t count, const Clock &clock) {
  if (count > missingArrivals)
    fail("more arrivals than the {} of the mbarrier's phase", arrivalsPerPhase);
  missingArrivals -= count;
  gathered.learn(clock);
  endPhaseIfComplete();
}

void MBarrier::addLoad(uint32_t bytes, std::function<void()> transfer) {
  issued = nextLoad();
  loads.push_back({issued, bytes, std::move(transfer)});
}

void MBarrier::endPhaseIfComplete() {
  if (missingArrivals != 0 || missingBytes != 0)
    return;
  currentParity = !currentParity;
  missingArrivals = arrivalsPerPhase;
  released = gathered;
}

bool MBarrier::tryWait(bool parity, Clock &clock) {
  while (parity == currentParity && missingArrivals == 0 && !loads.empty()) {
    const Load &load = loads.front();
    load.transfer();
    missingBytes -= load.bytes;
    gathered.learn(load.event);
    loads.pop_front();
    endPhaseIfComplete();
  }
  if (parity == currentParity)
    return false;
  clock.learn(released);
  return true;
}
