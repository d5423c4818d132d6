#include "lib/Backend/CPU/Attention/Blocking.h"

#include "lib/Backend/CPU/MicroKernel/Amx.h"

using namespace mlir;

namespace attn::cpu {

/// Fewer sums than this would wait for one another in the FMA pipelines.
constexpr int64_t leastSums = 8;
constexpr int64_t mostPanelGroups = 4;

Blocking Blocking::fit(const MicroKernel &kernel, const Simd &simd,
                       CpuScheduleAttr schedule) {
  int64_t step = kernel.stepRows();
  if (kernel.usesTiles())
    return {tilesAcrossBlock * step, tilesAcrossBlock, step};
  int64_t rows = llvm::alignTo(schedule.getRegisterRows(), step);
  int64_t groups = (simd.registers - 1) / (rows + kernel.stepWords());
  return {rows, std::clamp<int64_t>(groups, 1, mostPanelGroups), step};
}

Blocking Blocking::wide(const Task &task) {
  Blocking blocking = fit(task.kernel, task.simd, task.schedule);
  while (llvm::divideCeil(task.schedule.getQueryTile(), task.simd.lanes) %
         blocking.groups)
    --blocking.groups;
  return blocking;
}

Blocking Blocking::narrow(const Task &task) {
  Blocking widest = fit(task.kernel, task.simd, task.schedule);
  return {std::max(leastSums, widest.rows), 1, widest.stepRows};
}

SmallVector<ColumnRun, 2> Blocking::cover(Expr width) const {
  Expr zero = width.like(0);
  width = roundUp(width, stepRows);
  std::optional<int64_t> known = width.asConstant();
  if (!known || *known % rows == 0)
    return {{zero, roundUp(width, rows), rows}};
  // The columns left over get a smaller tile, or share two with the last whole
  // tile's if they are too few.
  int64_t rest = *known % rows;
  int64_t tiles = rest * groups < leastSums && *known > rows ? 2 : 1;
  rest += (tiles - 1) * rows;
  int64_t columns = llvm::alignTo(llvm::divideCeil(rest, tiles), stepRows);
  Expr whole = width - rest;
  return {{zero, whole, rows}, {whole, whole + tiles * columns, columns}};
}

} // namespace attn::cpu
