//===- SharedMemory.h - A block's shared memory and its history -----------===//

#ifndef SIMULATOR_MACHINE_SHAREDMEMORY_H
#define SIMULATOR_MACHINE_SHAREDMEMORY_H

#include "Machine/Clock.h"

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace sim {

struct Access {
  Event event;
  uint32_t line = 0;
  /// Set for an access that is one lane's own.
  std::optional<uint8_t> lane;
};

/// Refuses accesses that are out of bounds, misaligned, unordered with another
/// agent's, or reads of what was never written.
class SharedMemory {
public:
  static constexpr unsigned chunkSize = 16;

  explicit SharedMemory(uint32_t size);
  /// Forgets all writes, for the next block.
  void reset();

  /// `size` is a power of two, up to a chunk. `clock` is the issuing warp's.
  std::byte *read(uint64_t address, unsigned size, Access access,
                  const Clock &clock);
  std::byte *write(uint64_t address, unsigned size, Access access,
                   const Clock &clock);

private:
  /// The last write to some bytes, and each agent's last read since.
  struct History {
    Access write;
    std::vector<Access> reads;
  };
  /// A chunk is split evenly, as finely as accesses have needed since it was
  /// last written whole.
  using Chunk = std::vector<History>;

  std::span<History> histories(uint64_t address, unsigned size);

  std::vector<std::byte> bytes;
  std::vector<Chunk> chunks;
};

/// Where TMA and wgmma put `address` when rows are `span` bytes: 32, 64 or 128,
/// or 16 for no swizzle. The pattern follows the address, not the tile.
inline uint32_t swizzle(uint32_t address, uint32_t span) {
  return address ^ ((address >> 3) & (span - SharedMemory::chunkSize));
}

} // namespace sim

#endif // SIMULATOR_MACHINE_SHAREDMEMORY_H
