#include "lib/Backend/NVGPU/Resources.h"

#include "dialect/Loads.h"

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
          .isComputed = {!op.getLoadQuery().empty(), !op.getLoadKey().empty(),
                         !op.getLoadValue().empty()},
          .valueInKey = op.getValueInKey(),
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
      stages(static_cast<int>(WarpsAndStages::of(schedule).stages)) {
  if (problem.op)
    op = cast<LoadRegions>(*AttentionOp(problem.op));
}

TileShape::TileShape(PartialOp op)
    : TileShape(problemOf(op), op.getSchedule()) {
  this->op = cast<LoadRegions>(*op);
}

int TileShape::threads() const {
  int producers = wgmma ? warpgroupSize : 0;
  return warps * warpSize + producers;
}

int TileShape::sliceWidth() const {
  if (slices() == 1)
    return paddedValueWidth();
  return llvm::divideCeilSigned(values().panels(), slices()) * panelWidth();
}

int TileShape::lastSliceStart() const {
  return slices() == 1 ? 0 : values().panels() * panelWidth() - sliceWidth();
}

std::optional<LoadPlan> TileShape::planLoad(unsigned operand, int room) const {
  if (!problem.isComputed[operand] ||
      (mma && operand == kValue && problem.valueInKey))
    return std::nullopt;
  unsigned rank = cast<ShapedType>(op->getOperand(operand).getType()).getRank();
  int width = operand == kKey ? keyWidth : valueWidth;
  return LoadPlan(op, operand, {keyTile, width, rank - 1, rank - 2}, room);
}

bool TileShape::computes(unsigned operand) const {
  if (!needsStaging[operand]) {
    std::optional<LoadPlan> plan = planLoad(operand);
    needsStaging[operand] = plan && !(mma && plan->isCopy);
  }
  return *needsStaging[operand];
}

bool TileShape::takesTurns() const {
  if (!mma || problem.valueInKey)
    return mma && stages == 1 && !computes(kKey);
  // Sixteen rows each of Q, K and V must fit the least that any chip has.
  constexpr int mostRowBytes = 96 * 1024 / 16;
  return (2 * keys().panels() + values().panels()) *
             SwizzledLayout::panelBytes >
         mostRowBytes;
}

bool TileShape::hasValuesOverKeys() const {
  return mma && (problem.valueInKey || takesTurns() ||
                 (computes(kKey) && computes(kValue)));
}

int TileShape::tileStages() const {
  return takesTurns() || (mma && (computes(kKey) || computes(kValue))) ? 1
                                                                       : stages;
}

int TileShape::valuesOffset() const {
  return keysOffset() +
         (hasValuesOverKeys() ? 0 : tileStages() * keys().size());
}

int TileShape::valueStageBytes() const {
  return std::max(values().size(), hasValuesOverKeys() ? keys().size() : 0);
}

int TileShape::barriersOffset() const {
  return valuesOffset() + tileStages() * valueStageBytes();
}

int TileShape::sharedBytes() const {
  constexpr int roomForBarriers = 512;
  int scores = queryTile * keyTile * static_cast<int>(problem.products);
  if (wgmma)
    return barriersOffset() + roomForBarriers;
  return scoresOffset() + (keyParts() > 1 ? 4 * scores : 0);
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
  if (std::max(problem.keyWidth, problem.valueWidth) > maxWidth)
    return "its heads are wider than 256";
  if (llvm::is_contained(problem.isComputed, true) &&
      !(problem.isComputed[kKey] && problem.isComputed[kValue]))
    return "it computes an operand, and K or V is stored";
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
  for (int64_t width : {problem.keyWidth, problem.valueWidth})
    if (width < 1 || width > maxSlicedWidth)
      return fmt::format("widths must be static, from 1 to {}", maxSlicedWidth);
  if (keyTile % 16 != 0 || keyTile > 256)
    return "key_tile must be a multiple of 16, up to 256";
  if (stages < 1 || stages > 8)
    return "stages must be 1 to 8";

  if (mma) {
    if (!llvm::is_contained({1, 2, 4, 8}, warps))
      return "warps must be 1, 2, 4 or 8";
    if (queryTile != 32 * warps &&
        (queryTile % 16 != 0 || 16 * warps % queryTile != 0))
      return "query_tile must be 32 times warps, or 16 times a divisor of "
             "warps";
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
