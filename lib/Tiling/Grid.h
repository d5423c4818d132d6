// How the rows of an attention are cut into tiles, and in which order the
// tiles run.

#ifndef ATTN_TILING_GRID_H
#define ATTN_TILING_GRID_H

#include "lib/Analysis/RangeEmitter.h"
#include "lib/Emit/Tasks.h"

namespace attn {

/// The buffers of an attention, in its own order of dimensions.
struct Buffers {
  Buffers(Builder &b, AttentionOp op);

  mlir::Value query, key, value, output;
  /// Each may be null.
  mlir::Value pageTable, logSumExp, reduction;
  /// A softmax's statistics, if the op gives them apart.
  mlir::Value shift, sum;
  /// The sizes of the batch dimensions, then the number of queries.
  Exprs rows;
  Expr keys;
  /// How many consecutive heads share their K and V; at least 1.
  Expr groupSize;
};

/// A tile is named by one index for each batch dimension and one for its
/// queries.
class Grid {
public:
  /// With `packsHeads`, heads that share their K and V fill a tile that has
  /// room for the queries of several. A group is cut into even tiles of
  /// `enoughRows` or more, if given.
  Grid(const Buffers &buffers, ScheduleAttr schedule, bool packsHeads,
       std::optional<int64_t> enoughRows = std::nullopt);
  /// Tiles of `tile` rows of one matrix. `rows` has the batch's sizes and then
  /// the number of rows. That many `interleaved` matrices take turns.
  Grid(llvm::ArrayRef<Expr> rows, unsigned tile, Term interleaved = 1);

  /// For a backward pass: the rows are keys, and a tile has all the heads that
  /// share them.
  static Grid ofKeys(const Buffers &buffers, ScheduleAttr schedule);

  /// The number of tiles along each index.
  llvm::ArrayRef<Expr> getCounts() const { return counts; }
  Expr countTiles() const { return product(counts); }
  bool packsHeads() const { return headsPerTile.has_value(); }

  /// The tile that comes at `position` in the order of running.
  Exprs tileAt(Expr position) const;

  /// The coordinates of a tile's rows.
  Box rowsOf(llvm::ArrayRef<Expr> tile) const;

private:
  Range headsOf(Expr index) const;

  Expr queries, groupSize;
  unsigned queryTile;
  Exprs counts;
  std::optional<Expr> headsPerTile;
  Expr tilesPerGroup;
  /// How many matrices of the batch take turns, while their K and V are cached.
  Expr interleaved;
  bool rowsAreKeys = false;
};

} // namespace attn

#endif // ATTN_TILING_GRID_H
