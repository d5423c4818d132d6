// `tools/dev gpu-bundle` times rivals to these schedules. A winner becomes the
// default by editing one of the tables.

#include "lib/Backend/NVGPU/Schedules.h"

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Resources.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn::nvgpu {
namespace {

struct Row {
  /// The row serves widths up to this, if the chip has the shared memory.
  int64_t width;
  unsigned queryTile, keyTile, warps, stages;
  unsigned cacheMib = 32;
  /// It leaves no shared memory in which to stage a bias or a mask.
  bool isFull = false;
  /// So many blocks must fit a multiprocessor's shared memory.
  unsigned residents = 1;
};

// A third warpgroup hides more of the softmax, but leaves each 160 registers.
constexpr Row wgmmaRows[] = {
    {64, 192, 128, 12, 3},     {128, 128, 128, 8, 2, 12},
    {192, 128, 96, 8, 2},      {maxWidth, 128, 80, 8, 2, 32, true},
    {maxWidth, 128, 64, 8, 2},
};

constexpr Row mmaRows[] = {
    {64, 128, 64, 4, 2},
    {128, 128, 32, 4, 2},
    {maxWidth, 128, 64, 8, 1},
    {maxWidth, 64, 32, 4, 1},
};

// A thread has few scores: for f32, several products, or a long region.
constexpr Row smallRows[] = {
    {128, 64, 32, 4, 2},
    {128, 64, 32, 4, 1},
    {maxWidth, 64, 32, 4, 1},
    {maxWidth, 64, 16, 4, 1},
};

// One warp to a block: what matters is bytes in flight, from many small blocks.
constexpr Row decodeRows[] = {
    {128, 16, 32, 1, 2},
    {maxWidth, 16, 16, 1, 2},
};

// Beside the products of f32, a warp has no room for all of the widest rows.
constexpr Row slicedDecodeRows[] = {
    {maxWidth, 16, 16, 2, 2},
    {maxWidth, 16, 16, 1, 2},
};

// Converting a row takes a lane, so a tile has 32 keys or more. A second warp
// halves that work, which is most of what a decoding block does.
constexpr Row computedDecodeRows[] = {
    {128, 16, 64, 2, 1, 32, false, 4},
    {128, 16, 32, 2, 1},
    {maxWidth, 16, 64, 4, 1, 32, false, 2},
    {maxWidth, 16, 32, 4, 1},
    {maxWidth, 16, 16, 4, 1},
};

// The more queries a tile has, the less often K and V are computed.
constexpr Row computedRows[] = {
    {64, 128, 64, 4, 1},
    {maxWidth, 128, 64, 8, 1},
    {maxWidth, 64, 32, 4, 1},
    {maxWidth, 32, 32, 4, 1},
};

// Two or four warps share each 16 rows. The registers of a multiprocessor hold
// 64 rows of the output.
constexpr Row wideRows[] = {
    {maxSlicedWidth, 64, 32, 8, 2}, {maxSlicedWidth, 64, 32, 8, 1},
    {maxSlicedWidth, 32, 32, 8, 2}, {maxSlicedWidth, 32, 32, 8, 1},
    {maxSlicedWidth, 32, 16, 8, 2}, {maxSlicedWidth, 32, 16, 8, 1},
    {maxSlicedWidth, 16, 16, 4, 1},
};

constexpr Row wideDecodeRows[] = {
    {maxSlicedWidth, 16, 32, 4, 2, 32, false, 2},
    {maxSlicedWidth, 16, 32, 4, 1, 32, false, 2},
    {maxSlicedWidth, 16, 32, 4, 2},
    {maxSlicedWidth, 16, 32, 4, 1},
    {maxSlicedWidth, 16, 16, 4, 2},
    {maxSlicedWidth, 16, 16, 4, 1},
};

ArrayRef<Row> rowsFor(const Problem &problem, bool useWgmma, bool isComputed) {
  bool hasFewScores = problem.elementType.isF32() || problem.products > 1 ||
                      problem.hasLongRegion;
  if (useWgmma)
    return ArrayRef(wgmmaRows).drop_front(
        problem.needsRegisters || problem.isComputed[kKey] ? 1 : 0);
  if (std::max(problem.keyWidth, problem.valueWidth) > maxWidth)
    return problem.decode ? wideDecodeRows
                          : ArrayRef(wideRows).drop_front(hasFewScores ? 2 : 0);
  if (problem.decode && isComputed)
    return computedDecodeRows;
  if (problem.decode && problem.elementType.isF32() && problem.valueWidth > 192)
    return slicedDecodeRows;
  if (problem.decode)
    return decodeRows;
  if (hasFewScores)
    return smallRows;
  return isComputed ? ArrayRef(computedRows) : mmaRows;
}

ScheduleAttr toAttr(const Row &row, bool useWgmma, MLIRContext *context) {
  if (useWgmma)
    return WgmmaScheduleAttr::get(context, row.queryTile, row.keyTile,
                                  row.cacheMib, row.warps, row.stages,
                                  /*ping_pong=*/true, /*overlap=*/true,
                                  /*persistent=*/true, /*fp8=*/false);
  return MmaScheduleAttr::get(context, row.queryTile, row.keyTile, row.cacheMib,
                              row.warps, row.stages, /*tf32=*/false);
}

} // namespace

ScheduleAttr chooseSchedule(const Problem &problem, const Chip &chip) {
  MLIRContext *context = problem.elementType.getContext();
  bool useWgmma = chip.hasWgmma && !problem.decode && !problem.hasLongRegion &&
                  !whyNotWgmma(problem);
  auto fits = [&](const Row &row) {
    TileShape shape(problem, toAttr(row, useWgmma, context));
    if (!shape.whyNotOn(chip).empty() ||
        (problem.valueInKey && shape.takesTurns() && row.width > maxWidth))
      return false;
    int bytes = shape.sharedBytes();
    for (unsigned operand : {kKey, kValue})
      if (std::optional<LoadPlan> plan = shape.planLoad(operand);
          plan && shape.computes(operand))
        bytes += plan->stagingBytes;
    return row.residents * bytes <= chip.sharedBytes;
  };
  TileShape any(problem, toAttr(mmaRows[0], /*useWgmma=*/false, context));
  bool isComputed = any.computes(kKey) || any.computes(kValue);
  ArrayRef<Row> rows = rowsFor(problem, useWgmma, isComputed);
  bool stagesTerms =
      problem.hasScore || problem.needsRegisters || problem.isComputed[kKey];
  // The last row stands in if none serves, so that the lowering can say why.
  Row row = *llvm::find_if(rows.drop_back(), [&](const Row &row) {
    return !(row.isFull && stagesTerms) &&
           std::max(problem.keyWidth, problem.valueWidth) <= row.width &&
           fits(row);
  });
  // Pages take longer to arrive than what TMA copies, and a tile that serves as
  // V is in use all through its step.
  Row deeper = row;
  ++deeper.stages;
  bool wantsDeeper = useWgmma ? problem.paged : problem.valueInKey;
  if (isComputed && !useWgmma)
    row.stages = deeper.stages = 1;
  return toAttr(wantsDeeper && fits(deeper) ? deeper : row, useWgmma, context);
}

Choices listChoices(ScheduleAttr schedule, bool decode) {
  auto [warps, stages] = WarpsAndStages::of(schedule);
  Choices choices = {choiceOf("key_tile", schedule.getKeyTile(),
                              {16, 32, 64, 80, 96, 128, 176}),
                     choiceOf("stages", stages, {1, 2, 3})};
  if (decode && warps > 1)
    choices.push_back(choiceOf("warps", warps, {1, 2, 4, 8}));
  if (decode)
    return choices;
  // A warp has a whole number of 16 rows, so these two go together.
  std::vector<std::string> &rows = choices.emplace_back();
  using Tile = std::pair<unsigned, unsigned>;
  SmallVector<Tile> tiles = {{64, 4}, {128, 4}, {128, 8}, {192, 12}};
  if (schedule.getQueryTile() < 16 * warps)
    tiles = {{32, 4}, {32, 8}, {64, 8}};
  tiles.insert(tiles.begin(), {schedule.getQueryTile(), warps});
  for (auto [queries, count] : tiles)
    rows.push_back(fmt::format("query_tile={},warps={}", queries, count));
  if (auto wgmma = dyn_cast<WgmmaScheduleAttr>(schedule))
    for (auto [field, isOn] : {std::pair("ping_pong", wgmma.getPingPong()),
                               {"overlap", wgmma.getOverlap()},
                               {"persistent", wgmma.getPersistent()}})
      choices.push_back(choiceOf(field, isOn, {0, 1}));
  return choices;
}

/// Blocks run in waves, so only the numbers that just fill one are tried.
Expr countSplits(Expr tiles, Expr keys, ScheduleAttr schedule) {
  constexpr int64_t fewestKeys = 256, mostWaves = 4;
  // In keys: a task's start, and the way of a share's f32 rows to the merge.
  constexpr int64_t startCost = 128;
  int64_t mergeCost = 4 * int64_t{schedule.getQueryTile()};
  // Eight warps fill a multiprocessor's registers, and four decoding blocks of
  // one warp have enough bytes in flight.
  int64_t residents = std::clamp<int64_t>(
      8 / std::max(WarpsAndStages::of(schedule).warps, 1U), 1, 4);

  Builder &b = tiles.builder();
  Expr places = Expr(b, ThreadsOp::create(b, b.getIndexType())) * residents;
  tiles = max(tiles, 1);
  Expr best = tiles.like(1),
       least = ceilDiv(tiles, places) * (keys + startCost);
  for (int64_t waves = 1; waves <= mostWaves; ++waves) {
    Expr splits = clamp(places * waves / tiles, 1, keys / fewestKeys);
    Expr cost = ceilDiv(tiles * splits, places) *
                (keys / splits + (startCost + mergeCost));
    // A small gain is lost where a mask makes the tiles uneven.
    Expr isBetter = cost < least - least / 16;
    best = select(isBetter, splits, best);
    least = select(isBetter, cost, least);
  }
  return best;
}

} // namespace attn::nvgpu
