//===- Clock.h - What is known to have happened ---------------------------===//
//
// Races are found with vector clocks. Whatever can touch shared memory in its
// own time is an agent: a warp, or a queue of asynchronous operations. An agent
// numbers its accesses, and a clock holds the last number of each agent that is
// known to be over. Waits and barriers are the only ways to learn more, so a
// missing one is found in whatever order the warps happen to run.
//
//===----------------------------------------------------------------------===//

#ifndef SIMULATOR_MACHINE_CLOCK_H
#define SIMULATOR_MACHINE_CLOCK_H

#include <algorithm>
#include <array>
#include <cstdint>

namespace sim {

struct Agent {
  enum Kind : uint8_t {
    Threads,     ///< The loads and stores of a warp.
    Copies,      ///< The cp.async of a warp.
    TensorStore, ///< The TMA stores of a warp.
    Wgmma,       ///< The products of a warpgroup.
    TensorLoad,  ///< The TMA loads that complete on one mbarrier.
  };
  static constexpr unsigned kinds = TensorLoad + 1;
  static constexpr unsigned perKind = 32;

  Kind kind;
  uint8_t index;

  unsigned id() const { return kind * perKind + index; }
  bool usesAsyncProxy() const { return kind >= TensorStore; }
  bool operator==(const Agent &) const = default;
};

/// Times start at 1.
struct Event {
  Agent agent{};
  uint32_t time = 0;
};

class Clock {
public:
  bool knows(Event event) const { return event.time <= seen[event.agent.id()]; }
  /// Whether a proxy fence lies between `event` and now.
  bool knowsFenced(Event event) const {
    return event.time <= fenced[event.agent.id()];
  }
  Event latest(Agent agent) const { return {agent, seen[agent.id()]}; }

  void learn(Event event) {
    uint32_t &time = seen[event.agent.id()];
    time = std::max(time, event.time);
  }
  void learn(const Clock &other) {
    for (unsigned id = 0; id < seen.size(); ++id) {
      seen[id] = std::max(seen[id], other.seen[id]);
      fenced[id] = std::max(fenced[id], other.fenced[id]);
    }
  }
  /// Forgets `event` and all that its agent did later.
  void forget(Event event) {
    unsigned id = event.agent.id();
    seen[id] = std::min(seen[id], event.time - 1);
    fenced[id] = std::min(fenced[id], seen[id]);
  }
  void fenceProxy() { fenced = seen; }

  /// A warp has one clock, but a lane's writes reach its other lanes only at a
  /// barrier.
  void synchronizeLanes(uint8_t warp) {
    knownToAllLanes = {latest({Agent::Threads, warp}),
                       latest({Agent::Copies, warp})};
  }
  bool isKnownToOneLane(Event event) const {
    return std::ranges::any_of(knownToAllLanes, [&](Event known) {
      return known.agent == event.agent && known.time < event.time;
    });
  }

private:
  std::array<uint32_t, size_t{Agent::kinds} * Agent::perKind> seen{}, fenced{};
  std::array<Event, 2> knownToAllLanes;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_CLOCK_H
