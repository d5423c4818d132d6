//===- Launch.cpp - One run of a kernel -----------------------------------===//

#include "Machine/Launch.h"

#include "Machine/Block.h"
#include "PTX/Fault.h"

#include <numeric>
#include <random>

using namespace sim;

void Launch::run(uint32_t seed) {
  std::minstd_rand random(std::mt19937{seed}());
  std::vector<uint64_t> order(grid.count());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  Block block(*this);
  for (uint64_t index : order) {
    Dim3 at = grid.coordinates(index);
    try {
      block.run(at, random());
    } catch (const Fault &fault) {
      fail("kernel '{}', block ({}, {}, {}), {}", kernel.name, at.x, at.y, at.z,
           fault.what());
    }
  }
}

uint32_t Launch::registersPerThread() const {
  uint64_t resident = kernel.maxThreads.value_or(threads).count() *
                      std::max(kernel.minBlocksPerSM.value_or(1), 1U);
  uint32_t fitting = registersPerSM / resident / 8 * 8;
  return std::min(fitting, kernel.maxRegisters.value_or(256));
}
