//===- GlobalMemory.h - The device's allocations --------------------------===//

#ifndef SIMULATOR_MACHINE_GLOBALMEMORY_H
#define SIMULATOR_MACHINE_GLOBALMEMORY_H

#include <cstddef>
#include <cstdint>
#include <map>

namespace sim {

/// Device addresses are not valid on the host, lie far apart and are never used
/// twice, so a stray pointer cannot work by luck. Pages are mapped when
/// touched.
class GlobalMemory {
public:
  /// An address for `allocate` that has never been given out.
  uint64_t reserve();
  void allocate(uint64_t address, uint64_t size);
  void free(uint64_t address);

  /// The host's view of `size` bytes, which must lie in one allocation.
  std::byte *find(uint64_t address, uint64_t size) {
    if (!recent.holds(address, size))
      recent = search(address, size);
    return recent.data + (address - recent.address);
  }

private:
  struct Allocation {
    uint64_t address = 0, size = 0;
    std::byte *data = nullptr;

    bool holds(uint64_t first, uint64_t count) const {
      return count <= size && first - address <= size - count;
    }
  };

  Allocation search(uint64_t address, uint64_t size) const;

  std::map<uint64_t, Allocation> allocations;
  Allocation recent;
  uint64_t lastAddress = uint64_t{1} << 56;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_GLOBALMEMORY_H
