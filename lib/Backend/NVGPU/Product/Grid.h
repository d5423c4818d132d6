// How a product's outputs are cut into tiles, and which of them a task has.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_GRID_H
#define ATTN_BACKEND_NVGPU_PRODUCT_GRID_H

#include "dialect/ProductOps.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

/// Whether a tile can hold whole heads of this width, to rotate them.
bool canRotate(int64_t headWidth);
/// The least power of two from `columns` on that holds a head of each output.
int widenToHeads(ProductOp op, int columns);
/// For each output, the most of `columns` that make whole heads.
llvm::SmallVector<int> fitHeads(ProductOp op, int columns);

/// The rows of a whole batch form one matrix, unless the weights have a batch
/// too. All is of index type.
struct ProductRows {
  ProductRows(Builder &b, ProductOp op);
  /// Makes a matrix of each element of the batch, unless `condition` holds.
  void joinOnlyIf(Expr condition);

  /// The batch, then the rows of each of its elements.
  Exprs counts;
  Expr matrices, rows;
};

/// One tile of one output. All is i32.
struct ProductTask {
  /// The index coordinates of a row of the tile. Past its end, those of the
  /// last.
  Exprs coordinatesOf(Expr row) const;
  /// The coordinates in a factor's batch that go with those of a row.
  Exprs batchIn(const Strided &factor, llvm::ArrayRef<Expr> row) const;
  /// The index coordinates in the input of a row of the tile, at a depth.
  Exprs pointInInput(ProductOp op, Expr row, Expr depth) const;
  /// Those of an element of the task's matrix of weights.
  Exprs pointInWeights(ProductOp op, unsigned output, Expr row,
                       Expr column) const;
  Expr hasStoredWeights(ProductOp op) const;
  /// Emits `body` for each output, to run for the task's own.
  void forOwnOutput(const Carried &carried,
                    llvm::function_ref<void(unsigned output)> body) const;

  Exprs rowCounts;
  unsigned outputs;
  Expr which, matrix, top, rows, firstColumn, columns;
  /// An index, which counts through the batch.
  Expr firstRow;
};

class ProductGrid {
public:
  /// Emits host code. `tileRows` is an index, and each output has its own width
  /// of a tile.
  ProductGrid(ProductOp op, const ProductRows &rows, Expr tileRows,
              llvm::ArrayRef<int> tileColumns);

  Expr tasks() const { return all.matrices * rowTiles * columnTileEnds.back(); }
  ProductTask locate(Expr task) const;
  int columnsOf(unsigned output) const { return tileColumns[output]; }

private:
  ProductRows all;
  Expr tileRows, rowTiles;
  llvm::SmallVector<int> tileColumns;
  /// Column tiles are numbered through all the outputs.
  Exprs widths, columnTileEnds;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_GRID_H
