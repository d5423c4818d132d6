//===- Warp.h - 32 threads that execute together --------------------------===//

#ifndef SIMULATOR_MACHINE_WARP_H
#define SIMULATOR_MACHINE_WARP_H

#include "Machine/AsyncQueue.h"
#include "Machine/Registers.h"
#include "Machine/SharedMemory.h"
#include "Machine/WgmmaQueue.h"

namespace sim {

class Block;

constexpr unsigned warpsPerGroup = 4;

/// Lanes at the same instruction form a path and execute it at once. After a
/// divergent branch the path that is furthest behind goes first, and
/// collectives wait for all their members, so paths join again.
class Warp : public Registers {
public:
  Warp(Block &block, uint8_t index, LaneMask lanes,
       std::span<RegisterRow> rows);

  /// Runs until every lane has exited or must wait. Returns whether any moved.
  bool run();
  bool hasExited() const { return paths.empty(); }
  /// Where the lanes are, for the report of a deadlock.
  std::string describeWait() const;

  const Instruction &instruction() const { return *current; }
  /// Called by an action that cannot finish yet; it will be tried again.
  void stall() { stalled = true; }

  /// An access by the current instruction, as `event` or as the warp itself.
  Access access(Event event) const { return {event, current->line}; }
  Access access() const { return access(clock.latest(self())); }
  Access laneAccess(unsigned lane) const {
    return {clock.latest(self()), current->line, lane};
  }
  /// Starts a new time, which those who copied the clock so far know nothing
  /// of.
  void tick() { clock.learn({self(), clock.latest(self()).time + 1}); }

  /// A lane's arrival vouches for another lane's stores only after a barrier
  /// between the two.
  void noteSharedStore();
  void synchronizeLanes();
  /// What an arrival by the active lanes tells those who wait for it.
  Clock release();

  Block &block;
  const uint8_t index;
  Clock clock;
  AsyncQueue copies, tensorStores;
  WgmmaQueue products;
  std::vector<std::byte> localMemory;
  /// Registers for each thread, which setmaxnreg changes.
  uint32_t registerBudget;
  /// Set while the warp waits at a named barrier.
  bool asleep = false;
  /// Whether the last mbarrier.try_wait gave up.
  bool timedOut = false;

private:
  struct Path {
    uint32_t next;
    LaneMask lanes;
  };

  Agent self() const { return {Agent::Threads, index}; }
  bool step(Path &path);
  bool execute(const Path &path);
  void joinPaths();

  const Kernel &kernel;
  std::vector<Path> paths;
  LaneMask live;
  /// The lanes with stores that the others cannot vouch for, and the first
  /// such.
  LaneMask unsynchronized = 0;
  Event firstUnsynchronized;
  const Instruction *current = nullptr;
  bool stalled = false;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_WARP_H
