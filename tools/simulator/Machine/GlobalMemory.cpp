//===- GlobalMemory.cpp - The device's allocations ------------------------===//

#include "Machine/GlobalMemory.h"

#include "PTX/Fault.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

using namespace sim;

constexpr uint64_t largestAllocation = uint64_t{80} << 30;
constexpr uint64_t allocationSpacing = uint64_t{1} << 38;
constexpr uint64_t poisonedBytes = uint64_t{64} << 20;

uint64_t GlobalMemory::reserve() { return lastAddress += allocationSpacing; }

void GlobalMemory::allocate(uint64_t address, uint64_t size) {
  if (allocations.contains(address))
    fail("a graph is launched again before its allocation is freed");
  void *data = size > largestAllocation
                   ? MAP_FAILED
                   : mmap(nullptr, size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED)
    fail("cannot allocate {} bytes", size);
  // All ones is a NaN in every format, so what was never written stands out.
  std::memset(data, 0xff, std::min(size, poisonedBytes));
  allocations[address] = {address, size, static_cast<std::byte *>(data)};
}

void GlobalMemory::free(uint64_t address) {
  auto found = allocations.find(address);
  if (found == allocations.end())
    fail("{:#x} is not the start of a live allocation", address);
  munmap(found->second.data, found->second.size);
  allocations.erase(found);
  recent = {};
}

GlobalMemory::Allocation GlobalMemory::search(uint64_t address,
                                              uint64_t size) const {
  uint64_t nearest = (address + allocationSpacing / 2) & -allocationSpacing;
  auto found = allocations.find(nearest);
  if (found == allocations.end())
    fail("out of bounds: {:#x} is in no live device allocation", address);
  if (!found->second.holds(address, size))
    fail("out of bounds: {} bytes at offset {} of an allocation of {} bytes",
         size, static_cast<int64_t>(address - nearest), found->second.size);
  return found->second;
}
