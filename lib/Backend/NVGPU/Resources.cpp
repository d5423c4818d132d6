#include "lib/Backend/NVGPU/Resources.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn::nvgpu {

static Problem problemOf(PartialOp op) {
  MemRefType q = op.getQuery().getType(), k = op.getKey().getType(),
             v = op.getValue().getType();
  return {.elementType = q.getElementType(),
          .keyWidth = k.getShape().back(),
          .valueWidth = v.getShape().back(),
          .rank = std::max({q.getRank(), k.getRank(), v.getRank()}),
          .paged = static_cast<bool>(op.getPageTable())};
}

TileShape::TileShape(const Problem &problem, const Schedule &schedule)
    : problem(problem), schedule(schedule),
      elementBytes(problem.elementType.isF32() ? 4 : 2),
      keyWidth(static_cast<int>(problem.keyWidth)),
      valueWidth(static_cast<int>(problem.valueWidth)),
      queryTile(static_cast<int>(schedule.queryTile)),
      keyTile(static_cast<int>(schedule.keyTile)),
      warps(static_cast<int>(schedule.warps)),
      stages(static_cast<int>(schedule.stages)) {}

TileShape::TileShape(PartialOp op)
    : TileShape(problemOf(op), Schedule::from(op.getSchedule())) {}

int TileShape::threads() const {
  int producers = schedule.keyLoop == KeyLoop::Wgmma ? warpgroupSize : 0;
  return warps * warpSize + producers;
}

int TileShape::sharedBytes() const {
  constexpr int roomForBarriers = 512;
  return barriersOffset() +
         (schedule.keyLoop == KeyLoop::Wgmma ? roomForBarriers : 0);
}

const char *whyNotWgmma(const Problem &problem) {
  if (problem.elementType.isF32())
    return "its operands are f32";
  if (problem.rank > 5)
    return "TMA takes at most five dimensions";
  if (problem.keyWidth % 8 != 0 || problem.valueWidth % 8 != 0)
    return "TMA needs rows that are multiples of 16 bytes";
  return nullptr;
}

std::string TileShape::whyNotOn(const Chip &chip) const {
  if (std::min(problem.keyWidth, problem.valueWidth) < 1 ||
      std::max(problem.keyWidth, problem.valueWidth) > 256)
    return "widths must be static, from 1 to 256";
  if (keyTile % 16 != 0 || keyTile > 256)
    return "key_tile must be a multiple of 16, up to 256";
  if (stages < 1 || stages > 8)
    return "stages must be 1 to 8";

  if (schedule.keyLoop == KeyLoop::Mma) {
    if (!llvm::is_contained({1, 2, 4, 8}, warps))
      return "warps must be 1, 2, 4 or 8";
    if (queryTile != 16 * warps && queryTile != 32 * warps)
      return "query_tile must be 16 or 32 times warps";
  } else if (schedule.keyLoop == KeyLoop::Wgmma) {
    if (!chip.hasWgmma)
      return "wgmma needs the target sm_90a";
    if (const char *reason = whyNotWgmma(problem))
      return fmt::format("wgmma cannot be used, as {}", reason);
    if (warps != 8 && warps != 12)
      return "warps must be 8 or 12";
    if (queryTile != 16 * warps)
      return "query_tile must be 16 times warps";
    if (schedule.overlap && stages < 2)
      return "overlap needs two stages or more";
    if (problem.paged && stages < 2)
      return "pages need two stages or more";
  } else {
    return "key_loop must be mma or wgmma";
  }

  if (std::cmp_greater(sharedBytes(), chip.sharedBytes))
    return fmt::format("it needs {} bytes of shared memory and the chip has {}",
                       sharedBytes(), chip.sharedBytes);
  return {};
}

} // namespace attn::nvgpu
