#include "lib/Backend/NVGPU/Backward/BackwardShape.h"

#include "lib/Backend/NVGPU/Backward/PrepareDerivative.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn::nvgpu {

static Problem problemOf(PartialBackwardOp op) {
  return {.elementType = getElementTypeOrSelf(op.getQuery()),
          .keyWidth = op.getKey().getType().getShape().back(),
          .valueWidth = op.getValue().getType().getShape().back(),
          .hasScore = !op.getScore().empty() || !op.getWeight().empty(),
          .hasMask = !op.getMask().empty(),
          .products = op.getProductCount(),
          .streamsKeys = op.getStreamsKeys(),
          .sums = static_cast<unsigned>(op.getSums().size())};
}

BackwardShape::BackwardShape(const Problem &problem, ScheduleAttr schedule)
    : problem(problem), mma(dyn_cast<MmaScheduleAttr>(schedule)),
      widths{static_cast<int>(problem.keyWidth),
             static_cast<int>(problem.valueWidth)},
      elementBytes(problem.elementType.isF32() ? 4 : 2),
      rows(static_cast<int>(schedule.getKeyTile())),
      columns(static_cast<int>(schedule.getQueryTile())),
      warps(static_cast<int>(WarpsAndStages::of(schedule).warps)),
      stages(static_cast<int>(WarpsAndStages::of(schedule).stages)) {
  if (problem.streamsKeys)
    std::swap(rows, columns);
}

BackwardShape::BackwardShape(PartialBackwardOp op)
    : BackwardShape(problemOf(op), op.getSchedule()) {}

int BackwardShape::statisticsBytes() const {
  return problem.streamsKeys ? 0 : 4 * columns * int{statisticCount};
}

int BackwardShape::sharedBytes() const {
  constexpr int alignment = SwizzledLayout::panelBytes;
  bool hasDiagonals = problem.streamsKeys && problem.sums > 0;
  int end = diagonalsOffset() + hasDiagonals * warps * 8 * 4 * diagonalsWidth();
  return static_cast<int>(llvm::alignTo(end, alignment));
}

int BackwardShape::spareRegisters() const {
  int keys = padded(widths[0]), values = padded(widths[1]), gradients = keys;
  bool hasMoreToKeep = problem.hasScore || problem.elementType.isF32();
  int budget = hasMoreToKeep ? 160 : 192;
  if (!problem.streamsKeys) {
    bool sumsBoth = rowBytes(0) + rowBytes(1) <= maxGradientBytes;
    gradients = sumsBoth ? keys + values : std::max(keys, values);
    // A thread reads the statistics of a quarter of the columns.
    budget -= (columns - 32) / 4;
  }
  int matrices = static_cast<int>(problem.products + 1 + problem.sums);
  return budget - (gradients + matrices * columns) * rowsPerWarp() / warpSize;
}

std::string BackwardShape::whyNotOn(const Chip &chip) const {
  StringRef ownedTile = "key_tile", streamedTile = "query_tile";
  if (problem.streamsKeys)
    std::swap(ownedTile, streamedTile);
  if (!mma)
    return "key_loop must be mma";
  if (!llvm::all_of(widths, isSupportedWidth))
    return fmt::format("widths must be static, from 1 to {}", maxWidth);
  if (!llvm::is_contained({1, 2, 4, 8}, warps))
    return "warps must be 1, 2, 4 or 8";
  if (rows != 16 * warps && rows != 32 * warps)
    return ownedTile.str() + " must be 16 or 32 times warps";
  if (columns % 16 != 0 || columns > threads())
    return streamedTile.str() +
           " must be a multiple of 16, up to 32 times warps";
  if (stages != 1 && stages != 2)
    return "stages must be 1 or 2";
  if (std::cmp_greater(sharedBytes(), chip.sharedBytes))
    return fmt::format("it needs {} bytes of shared memory and the chip has {}",
                       sharedBytes(), chip.sharedBytes);
  return {};
}

namespace {

struct Row {
  unsigned owned, streamed, warps, stages;
  /// So many blocks must fit a multiprocessor's shared memory.
  int residents = 1;
};

// With 32 rows a warp uses each operand that it loads twice. Eight warps, in
// one block or two, keep the tensor cores busy through each other's exps.
constexpr Row rows[] = {
    {128, 64, 4, 2, 2}, {128, 32, 4, 2, 2}, {64, 64, 4, 2, 2}, {128, 64, 8, 2},
    {64, 32, 4, 2, 2},  {128, 32, 8, 2},    {128, 16, 8, 2},   {64, 32, 4, 2},
    {64, 16, 4, 2},     {64, 16, 4, 1},     {32, 16, 2, 1},
};

} // namespace

ScheduleAttr chooseBackwardSchedule(const Problem &problem, const Chip &chip) {
  auto toAttr = [&](Row row) {
    if (!problem.streamsKeys)
      std::swap(row.owned, row.streamed);
    return MmaScheduleAttr::get(problem.elementType.getContext(), row.owned,
                                row.streamed, /*cache_mib=*/16, row.warps,
                                row.stages, /*tf32=*/false);
  };
  // A thread has a copy of the regions for each of its scores.
  int mostScores = problem.hasLongRegion || problem.needsRegisters ? 16 : 64;
  if (problem.elementType.isF32())
    mostScores = problem.streamsKeys ? 16 : 8;
  // The last row stands in if none serves, so that the lowering can say why.
  return toAttr(*llvm::find_if(ArrayRef(rows).drop_back(), [&](Row row) {
    BackwardShape shape(problem, toAttr(row));
    int scores = shape.rowsPerWarp() * shape.columns / warpSize;
    bool fitsRegisters = shape.spareRegisters() >= 0 && scores <= mostScores;
    return (fitsRegisters || scores <= 8) &&
           std::cmp_less_equal(row.residents * shape.sharedBytes(),
                               chip.sharedBytes);
  }));
}

} // namespace attn::nvgpu
