// The default schedules for NVIDIA chips.

#include "lib/Codegen/Common/Schedule.h"

attn::Schedule attn::chooseGpuSchedule(const Problem &problem, const Chip &) {
  return {.keyLoop = KeyLoop::Mma,
          .queryTile = problem.decode ? 16U : 128U,
          .keyTile = 64,
          .cacheMib = 32,
          .warps = 4,
          .stages = 2};
}
