// Which tiles of keys each tile of queries visits.

#ifndef ATTN_TRANSFORMS_TILING_KEYPLAN_H
#define ATTN_TRANSFORMS_TILING_KEYPLAN_H

#include "lib/Analysis/MaskAnalysis.h"
#include "lib/Codegen/Common/Regions.h"
#include "lib/Transforms/Tiling/Grid.h"

namespace attn {

/// The key tiles of one task. Steps are i32.
struct KeyTiles {
  Expr count;
  /// Emits the tile of one step. Every GPU thread runs this at every step.
  std::function<KeyTile(Expr step)> at;
};

/// Where intervals describe the mask, each task computes its own tiles. Where
/// they do not, the tiles inside the intervals are tested ahead of the tasks,
/// once for all the heads that share a mask, and listed in a table.
class KeyPlan {
public:
  /// Emits the loops that fill the table, if there is to be one. `testers`
  /// tasks share the tests of one list.
  KeyPlan(AttentionOp op, const Grid &grid, Expr keys, unsigned keyTile,
          unsigned testers);

  /// Within a task, its key tiles.
  KeyTiles tilesOf(llvm::ArrayRef<Expr> tile);

private:
  KeyTiles walkIntervals(llvm::ArrayRef<Range> rows);
  KeyTiles readList(Expr list);
  void testTiles(Expr list, Expr tester, unsigned testers);
  void dropEmptyTiles(Expr list);
  KeyTile trim(const RangeEmitter &rows, KeyTile tile);
  KeyTile load(Expr list, Expr step);
  void store(Expr list, Expr step, KeyTile tile);

  Builder &b;
  const Grid &grid;
  Expr keys;
  unsigned keyTile;
  std::optional<MaskAnalysis> mask;
  /// The grid's counts, with 1 where the mask is the same throughout.
  Exprs listCounts;
  /// [list, step, begin or end] and [list]. Null without tile tests.
  mlir::Value lists, lengths;
};

} // namespace attn

#endif // ATTN_TRANSFORMS_TILING_KEYPLAN_H
