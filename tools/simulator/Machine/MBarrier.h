//===- MBarrier.h - A barrier in shared memory ----------------------------===//

#ifndef SIMULATOR_MACHINE_MBARRIER_H
#define SIMULATOR_MACHINE_MBARRIER_H

#include "Machine/Clock.h"

#include <deque>
#include <functional>

namespace sim {

/// A phase ends when all arrivals are in and all expected bytes have come.
/// Loads move their data only when a thread waits for them.
class MBarrier {
public:
  /// `loads` stands for the TMA loads that complete here.
  explicit MBarrier(Agent loads) : issued{loads, 0} {}

  void initialize(uint64_t count);
  void invalidate();
  bool isValid() const { return arrivalsPerPhase != 0; }
  bool hasLoadsInFlight() const { return !loads.empty(); }

  void expectBytes(uint64_t bytes);
  void arrive(uint64_t count, const Clock &clock);

  /// The event of the load that is added next.
  Event nextLoad() const { return {issued.agent, issued.time + 1}; }
  void addLoad(uint32_t bytes, std::function<void()> transfer);

  /// If the phase of this parity is over, `clock` learns what led to that.
  bool tryWait(bool parity, Clock &clock);

private:
  struct Load {
    Event event;
    uint32_t bytes;
    std::function<void()> transfer;
  };

  void endPhaseIfComplete();

  uint32_t arrivalsPerPhase = 0, missingArrivals = 0;
  int64_t missingBytes = 0;
  bool currentParity = false;
  Clock gathered, released;
  Event issued;
  std::deque<Load> loads;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_MBARRIER_H
