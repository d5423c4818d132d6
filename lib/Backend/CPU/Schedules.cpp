// The default schedules for CPUs.

#include "lib/Backend/CPU/Simd.h"
#include "lib/Target/Schedule.h"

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

/// Dynamic widths get the schedule of large ones.
static int64_t greatestWidth(const Problem &problem) {
  if (mlir::ShapedType::isDynamic(problem.keyWidth) ||
      mlir::ShapedType::isDynamic(problem.valueWidth))
    return 256;
  return std::max<int64_t>({problem.keyWidth, problem.valueWidth, 1});
}

static Schedule chooseDots(const Problem &problem, const cpu::Simd &simd) {
  // A tile is also the distance at which K and V are prefetched.
  constexpr int64_t tileBits = 128 * cpu::cacheLineBits;
  int64_t rowBits =
      greatestWidth(problem) * problem.elementType.getIntOrFloatBitWidth();
  auto keys = static_cast<unsigned>(tileBits / rowBits);
  return {.keyLoop = KeyLoop::Dots,
          .queryTile = simd.lanes == 16 ? 16U : 8U,
          .keyTile = llvm::bit_floor(std::clamp(keys, 16U, 64U)),
          .registerRows = 4};
}

static Schedule chooseLanes(const Problem &problem, const cpu::Simd &simd) {
  // Sixteen registers hold 6 × 2 sums, their two factors and one to spare.
  if (simd.registers == 16)
    return {.queryTile = 256, .keyTile = 96, .registerRows = 6};
  if (simd.lanes < 16)
    return {.queryTile = 128, .keyTile = 64, .registerRows = 4};
  // Larger tiles pay for their copies better, while they fit the second cache.
  if (greatestWidth(problem) > 128)
    return {.queryTile = 128, .keyTile = 64, .registerRows = 8};
  return {.queryTile = 256, .keyTile = 128, .registerRows = 8};
}

Schedule attn::chooseCpuSchedule(const Problem &problem, const Target &target) {
  cpu::Simd simd = cpu::Simd::of(target);
  return problem.decode ? chooseDots(problem, simd)
                        : chooseLanes(problem, simd);
}

Choices attn::listCpuChoices(const Schedule &schedule) {
  if (schedule.keyLoop == KeyLoop::Dots)
    return {choiceOf("key_tile", schedule.keyTile, {16, 32, 64, 128, 256}),
            choiceOf("register_rows", schedule.registerRows, {1, 2, 4, 8})};
  return {
      choiceOf("query_tile", schedule.queryTile,
               {64, 128, 192, 256, 384, 512, 768}),
      choiceOf("key_tile", schedule.keyTile, {32, 48, 64, 96, 128, 192, 256}),
      choiceOf("register_rows", schedule.registerRows, {4, 6, 8, 12})};
}
