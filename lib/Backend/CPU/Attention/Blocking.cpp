#include "lib/Backend/CPU/Attention/Blocking.h"

using namespace mlir;

namespace attn::cpu {

/// Fewer sums than this would wait for one another in the FMA pipelines.
constexpr int64_t leastSums = 8;
constexpr int64_t mostPanelGroups = 4;

Blocking Blocking::wide(const Task &task) {
  int64_t rows = task.schedule.getRegisterRows();
  int64_t groups = std::clamp<int64_t>((task.simd.registers - 1) / (rows + 1),
                                       1, mostPanelGroups);
  while (llvm::divideCeil(task.schedule.getQueryTile(), task.simd.lanes) %
         groups)
    --groups;
  return {rows, groups};
}

Blocking Blocking::narrow(const Task &task) {
  return {std::max<int64_t>(leastSums, task.schedule.getRegisterRows()), 1};
}

SmallVector<ColumnRun, 2> Blocking::cover(Expr width) const {
  Expr zero = width.like(0);
  std::optional<int64_t> known = width.asConstant();
  if (!known || *known % rows == 0)
    return {{zero, roundUp(width, rows), rows}};
  // The columns left over get a smaller tile, or share two with the last whole
  // tile's if they are too few.
  int64_t rest = *known % rows;
  int64_t tiles = rest * groups < leastSums && *known > rows ? 2 : 1;
  rest += (tiles - 1) * rows;
  int64_t columns = llvm::divideCeil(rest, tiles);
  Expr whole = width - rest;
  return {{zero, whole, rows}, {whole, whole + tiles * columns, columns}};
}

} // namespace attn::cpu
