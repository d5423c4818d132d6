// The default schedules for CPUs.

#include "lib/Codegen/CPU/Simd.h"
#include "lib/Codegen/Common/Schedule.h"

using namespace attn;

cpu::Simd cpu::Simd::of(const Target &target) {
  if (target.has("avx512bw") && target.has("avx512vl"))
    return {.lanes = 16,
            .registers = 32,
            .hasFma = true,
            .hasMasks = true,
            .hasBf16Dot = target.has("avx512bf16")};
  if (target.has("neon"))
    return {.lanes = 4, .registers = 32, .hasFma = true};
  return {.lanes = target.has("avx") ? 8 : 4,
          .registers = 16,
          .hasFma = target.has("fma")};
}

Schedule attn::chooseCpuSchedule(const Problem &problem, const Target &target) {
  if (problem.decode)
    return {.keyLoop = KeyLoop::Dots,
            .queryTile = 8,
            .keyTile = 32,
            .registerRows = 4};
  cpu::Simd simd = cpu::Simd::of(target);
  // Sixteen registers are best used by three vectors of queries.
  return {.keyLoop = KeyLoop::Lanes,
          .queryTile = simd.registers == 16 ? 144U : 128U,
          .keyTile = 64,
          .registerRows = simd.lanes == 16 ? 8U : 4U};
}
