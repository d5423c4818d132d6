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
          .paged = static_cast<bool>(op.getPageTable()),
          .products = op.getProductCount()};
}

WarpsAndStages WarpsAndStages::of(ScheduleAttr schedule) {
  if (auto mma = dyn_cast<MmaScheduleAttr>(schedule))
    return {mma.getWarps(), mma.getStages()};
  if (auto wgmma = dyn_cast<WgmmaScheduleAttr>(schedule))
    return {wgmma.getWarps(), wgmma.getStages()};
  return {};
}

TileShape::TileShape(const Problem &problem, ScheduleAttr schedule)
    : problem(problem), mma(dyn_cast<MmaScheduleAttr>(schedule)),
      wgmma(dyn_cast<WgmmaScheduleAttr>(schedule)),
      elementBytes(problem.elementType.isF32() ? 4 : 2),
      keyWidth(static_cast<int>(problem.keyWidth)),
      valueWidth(static_cast<int>(problem.valueWidth)),
      queryTile(static_cast<int>(schedule.getQueryTile())),
      keyTile(static_cast<int>(schedule.getKeyTile())),
      warps(static_cast<int>(WarpsAndStages::of(schedule).warps)),
      stages(static_cast<int>(WarpsAndStages::of(schedule).stages)) {}

TileShape::TileShape(PartialOp op)
    : TileShape(problemOf(op), op.getSchedule()) {}

int TileShape::threads() const {
  int producers = wgmma ? warpgroupSize : 0;
  return warps * warpSize + producers;
}

int TileShape::sharedBytes() const {
  constexpr int roomForBarriers = 512;
  return barriersOffset() + (wgmma ? roomForBarriers : 0);
}

SmallVector<std::pair<int, int>>
listSegments(std::optional<ArrayRef<int64_t>> widths, int64_t whole) {
  SmallVector<std::pair<int, int>> segments;
  int end = 0;
  for (int64_t width : widths ? *widths : ArrayRef(whole)) {
    segments.emplace_back(end, end + width);
    end = segments.back().second;
  }
  return segments;
}

const char *whyNotWgmma(const Problem &problem) {
  if (problem.elementType.isF32())
    return "its operands are f32";
  if (problem.products > 1)
    return "it has several products of Q and K";
  if (problem.rank > 5)
    return "TMA takes at most five dimensions";
  if (problem.keyWidth % 8 != 0 || problem.valueWidth % 8 != 0)
    return "TMA needs rows that are multiples of 16 bytes";
  return nullptr;
}

std::string TileShape::whyNotOn(const Chip &chip) const {
  if (!mma && !wgmma)
    return "key_loop must be mma or wgmma";
  if (!isSupportedWidth(problem.keyWidth) ||
      !isSupportedWidth(problem.valueWidth))
    return fmt::format("widths must be static, from 1 to {}", maxWidth);
  if (keyTile % 16 != 0 || keyTile > 256)
    return "key_tile must be a multiple of 16, up to 256";
  if (stages < 1 || stages > 8)
    return "stages must be 1 to 8";

  if (mma) {
    if (!llvm::is_contained({1, 2, 4, 8}, warps))
      return "warps must be 1, 2, 4 or 8";
    if (queryTile != 16 * warps && queryTile != 32 * warps)
      return "query_tile must be 16 or 32 times warps";
  } else {
    if (!chip.hasWgmma)
      return "wgmma needs the target sm_90a";
    if (const char *reason = whyNotWgmma(problem))
      return fmt::format("wgmma cannot be used, as {}", reason);
    if (warps != 8 && warps != 12)
      return "warps must be 8 or 12";
    if (queryTile != 16 * warps)
      return "query_tile must be 16 times warps";
    if (wgmma.getOverlap() && stages < 2)
      return "overlap needs two stages or more";
    if (problem.paged && stages < 2)
      return "pages need two stages or more";
  }

  if (std::cmp_greater(sharedBytes(), chip.sharedBytes))
    return fmt::format("it needs {} bytes of shared memory and the chip has {}",
                       sharedBytes(), chip.sharedBytes);
  return {};
}

} // namespace attn::nvgpu
