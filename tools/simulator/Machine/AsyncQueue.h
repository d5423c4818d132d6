//===- AsyncQueue.h - Copies that finish at their wait --------------------===//

#ifndef SIMULATOR_MACHINE_ASYNCQUEUE_H
#define SIMULATOR_MACHINE_ASYNCQUEUE_H

#include "Machine/Clock.h"
#include "PTX/Types.h"

#include <functional>
#include <vector>

namespace sim {

/// A warp's copies in flight, which each lane commits in groups. None moves any
/// data until a wait forces it to, which is as late as the ISA allows.
class AsyncQueue {
public:
  using Transfer = std::function<void(unsigned lane)>;

  explicit AsyncQueue(Agent agent) : agent(agent) {}

  /// The event of the copy that is pushed next.
  Event nextEvent() const { return {agent, issued + 1}; }
  bool empty() const { return copies.empty(); }

  void push(LaneMask lanes, Transfer transfer) {
    copies.push_back({++issued, lanes, committed, std::move(transfer)});
  }

  void commit(LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) { ++committed[lane]; });
  }

  /// Finishes all but the last `kept` groups; returns how far that has got.
  Event wait(LaneMask lanes, uint32_t kept) {
    for (Copy &copy : copies)
      forEachLane(copy.lanes & lanes, [&](unsigned lane) {
        if (committed[lane] - copy.group[lane] <= kept)
          return;
        copy.transfer(lane);
        copy.lanes &= ~(1U << lane);
      });
    std::erase_if(copies, [](const Copy &copy) { return copy.lanes == 0; });
    return {agent, empty() ? issued : copies.front().time - 1};
  }

private:
  struct Copy {
    uint32_t time;
    LaneMask lanes;
    Lanes<uint32_t> group;
    Transfer transfer;
  };

  Agent agent;
  uint32_t issued = 0;
  Lanes<uint32_t> committed{};
  std::vector<Copy> copies;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_ASYNCQUEUE_H
