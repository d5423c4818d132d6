// The default schedules for NVIDIA chips. `tools/dev gpu-bundle` times rivals
// to them; a winner becomes the default by editing one of these tables.

#include "lib/Backend/NVGPU/Resources.h"

#include <fmt/format.h>

using namespace mlir;
using namespace attn::nvgpu;

namespace attn {
namespace {

struct Row {
  /// The row serves widths up to this, if the chip has the shared memory.
  int64_t width;
  unsigned queryTile, keyTile, warps, stages;
  unsigned cacheMib = 32;
  /// It leaves no shared memory in which to stage a bias or a mask.
  bool isFull = false;
};

// A third warpgroup hides more of the softmax, but leaves each 160 registers.
constexpr Row wgmmaRows[] = {
    {64, 192, 128, 12, 3}, {128, 128, 128, 8, 2, 12},
    {192, 128, 96, 8, 2},  {256, 128, 80, 8, 2, 32, true},
    {256, 128, 64, 8, 2},
};

constexpr Row mmaRows[] = {
    {64, 128, 64, 4, 2},
    {128, 128, 32, 4, 2},
    {256, 128, 64, 8, 1},
    {256, 64, 32, 4, 1},
};

constexpr Row f32Rows[] = {
    {128, 64, 32, 4, 2},
    {128, 64, 32, 4, 1},
    {256, 64, 32, 4, 1},
    {256, 64, 16, 4, 1},
};

// One warp to a block: what matters is bytes in flight, from many small blocks.
constexpr Row decodeRows[] = {
    {128, 16, 32, 1, 2},
    {256, 16, 16, 1, 2},
};

ArrayRef<Row> rowsFor(const Problem &problem, KeyLoop loop) {
  if (loop == KeyLoop::Wgmma)
    return ArrayRef(wgmmaRows).drop_front(problem.needsRegisters ? 1 : 0);
  if (problem.decode)
    return decodeRows;
  if (problem.elementType.isF32())
    return f32Rows;
  return mmaRows;
}

} // namespace

Schedule chooseGpuSchedule(const Problem &problem, const Chip &chip) {
  bool useWgmma = chip.hasWgmma && !problem.decode && !whyNotWgmma(problem);
  Schedule schedule{.keyLoop = useWgmma ? KeyLoop::Wgmma : KeyLoop::Mma,
                    .pingPong = useWgmma,
                    .overlap = useWgmma,
                    .persistent = useWgmma};
  for (const Row &row : rowsFor(problem, schedule.keyLoop)) {
    if (row.isFull && (problem.hasScore || problem.needsRegisters))
      continue;
    schedule.cacheMib = row.cacheMib;
    schedule.queryTile = row.queryTile;
    schedule.keyTile = row.keyTile;
    schedule.warps = row.warps;
    schedule.stages = row.stages;
    if (std::max(problem.keyWidth, problem.valueWidth) <= row.width &&
        TileShape(problem, schedule).whyNotOn(chip).empty())
      break;
  }
  // Pages take longer to arrive than what TMA copies.
  Schedule deeper = schedule;
  ++deeper.stages;
  if (useWgmma && problem.paged &&
      TileShape(problem, deeper).whyNotOn(chip).empty())
    return deeper;
  return schedule;
}

Choices listGpuChoices(const Schedule &schedule, bool decode) {
  Choices choices = {
      choiceOf("key_tile", schedule.keyTile, {16, 32, 64, 80, 96, 128, 176}),
      choiceOf("stages", schedule.stages, {1, 2, 3})};
  if (decode)
    return choices;
  // A warp has a whole number of 16 rows, so these two go together.
  std::vector<std::string> &rows = choices.emplace_back();
  for (auto [queries, warps] : {std::pair(schedule.queryTile, schedule.warps),
                                {64, 4},
                                {128, 4},
                                {128, 8},
                                {192, 12}})
    rows.push_back(fmt::format("query_tile={},warps={}", queries, warps));
  if (schedule.keyLoop == KeyLoop::Wgmma)
    for (auto [field, isOn] : {std::pair("ping_pong", schedule.pingPong),
                               {"overlap", schedule.overlap},
                               {"persistent", schedule.persistent}})
      choices.push_back(choiceOf(field, isOn, {0, 1}));
  return choices;
}

} // namespace attn
