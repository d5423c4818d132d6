//===- Launch.h - One run of a kernel -------------------------------------===//

#ifndef SIMULATOR_MACHINE_LAUNCH_H
#define SIMULATOR_MACHINE_LAUNCH_H

#include "Machine/GlobalMemory.h"
#include "Machine/Traffic.h"

namespace sim {

constexpr uint32_t registersPerSM = 65536;

struct Launch {
  const Kernel &kernel;
  GlobalMemory &memory;
  Dim3 grid, threads;
  uint32_t dynamicSharedBytes;
  std::vector<std::byte> parameters;
  /// Null unless accesses are to be counted.
  Traffic *traffic;

  /// Runs the blocks one at a time. `seed` orders them and their warps.
  void run(uint32_t seed);
  /// What ptxas allows each thread, given the kernel's launch bounds.
  uint32_t registersPerThread() const;
};

} // namespace sim

#endif // SIMULATOR_MACHINE_LAUNCH_H
