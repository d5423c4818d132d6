// Which tiles of keys each tile of queries visits; or the other way round, if
// the mask analysis streams queries.

#ifndef ATTN_TILING_KEYPLAN_H
#define ATTN_TILING_KEYPLAN_H

#include "lib/Emit/Regions.h"
#include "lib/Tiling/Grid.h"
#include "lib/Tiling/MaskAnalysis.h"

namespace attn {

/// The key tiles of one task. Steps are i32.
struct KeyTiles {
  Expr count;
  /// Emits the tile of one step. It runs at every step, so it must be cheap.
  std::function<KeyTile(Expr step)> at;
};

/// Fills the empty region that maps a step to its tile.
void writeTiles(Builder &b, const KeyTiles &tiles, mlir::Region &region);

/// Who tests the tiles that intervals do not describe.
enum class TileTests : uint8_t {
  /// The mask runs on all of them.
  None,
  /// One task for each tile of queries, which fills its list.
  ByLists,
  /// One for each tile of scores or each key of it, where tasks are light.
  ByTiles
};

/// Where intervals describe the mask, each task computes its own tiles. Where
/// they do not, the tiles inside the intervals are tested ahead of the tasks,
/// once for all the heads that share a mask, and listed in a table.
class KeyPlan {
public:
  /// Emits the loops that fill the table, if there is to be one.
  KeyPlan(std::optional<MaskAnalysis> analysis, const Grid &grid, Expr keys,
          unsigned keyTile, TileTests tests);

  /// Within a task, its key tiles.
  KeyTiles tilesOf(llvm::ArrayRef<Expr> tile);

private:
  KeyTiles walkIntervals(llvm::ArrayRef<Range> rows);
  KeyTile testTile(const RangeEmitter &rows, KeyTile tile);
  void fillList(Expr list);
  void forEachCandidate(
      Term tasksEach,
      llvm::function_ref<void(Expr list, Expr step, Expr part,
                              llvm::ArrayRef<Range> rows, KeyTile tile)>
          body);
  void testTiles(mlir::Value tested);
  void testKeys(mlir::Value tested);
  void dropEmptyTiles(mlir::Value tested);
  mlir::Value allocateSteps(int64_t width, mlir::Type element);
  KeyTile trim(const RangeEmitter &rows, KeyTile tile);

  Builder &b;
  const Grid &grid;
  Expr keys;
  unsigned keyTile;
  std::optional<MaskAnalysis> mask;
  /// The grid's counts, with 1 where the mask is the same throughout.
  Exprs listCounts;
  Expr listCount, mostSteps;
  /// [list, step, begin or end] and [list]. Null without tile tests.
  mlir::Value lists, lengths;
};

} // namespace attn

#endif // ATTN_TILING_KEYPLAN_H
