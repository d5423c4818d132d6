//===- Block.h - The warps of a block and what they share -----------------===//

#ifndef SIMULATOR_MACHINE_BLOCK_H
#define SIMULATOR_MACHINE_BLOCK_H

#include "Machine/Launch.h"
#include "Machine/MBarrier.h"
#include "Machine/Warp.h"

namespace sim {

/// Its storage serves each block of a launch in turn.
class Block {
public:
  explicit Block(Launch &launch);

  void run(Dim3 position, uint32_t seed);

  /// Arrives at a named barrier of `threads`, by default all that have not
  /// exited. A warp that `waits` sleeps until the barrier is full.
  void arrive(Warp &warp, uint64_t barrier, std::optional<uint64_t> threads,
              bool waits);

  /// The mbarrier that `warp` initialises, or uses, at a shared address.
  MBarrier &createMBarrier(Warp &warp, uint64_t address);
  MBarrier &findMBarrier(Warp &warp, uint64_t address);

  Launch &launch;
  SharedMemory shared;
  std::vector<Warp> warps;
  /// What setmaxnreg has given back, in registers for each thread of one warp.
  uint32_t spareRegisters = 0;

private:
  struct NamedBarrier {
    std::optional<uint64_t> threads;
    /// A bit for each warp.
    uint32_t arrived = 0, waiting = 0;
    Clock clock;
  };

  void reset(Dim3 position);
  void releaseIfFull(NamedBarrier &barrier);
  void checkEnd() const;

  std::vector<RegisterRow> registers;
  std::map<uint64_t, NamedBarrier> namedBarriers;
  std::map<uint64_t, MBarrier> mbarriers;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_BLOCK_H
