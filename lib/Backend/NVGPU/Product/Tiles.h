// The tiles of a product's block.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_TILES_H
#define ATTN_BACKEND_NVGPU_PRODUCT_TILES_H

#include "dialect/ProductOps.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Emit/Expr.h"
#include "lib/Target/Target.h"

namespace attn::nvgpu {

/// Whether a tile can hold whole heads of this width, to rotate them.
bool canRotate(int64_t headWidth);

/// The sizes of a block's tiles, and their places in shared memory: a table of
/// the rows, then the stages, which the sums overwrite at the end.
struct ProductTiles {
  static constexpr int warps = 4, threads = warps * warpSize;
  static constexpr int warpColumns = 64;
  /// The table has each row's offsets in the input and in the output, as i64,
  /// and then its coordinates, as i32.
  static constexpr int inputField = 0, outputField = 8, coordinatesField = 16;
  /// The offset in the output of a row that lies outside its cache.
  static constexpr int64_t nowhere = INT64_MIN;

  ProductTiles(ProductOp op, const Chip &chip, bool isFew);

  /// The most columns of a tile that make whole heads.
  int64_t columnsFor(int64_t headWidth) const;

  /// In elements.
  int depth() const { return SwizzledLayout::panelBytes / elementBytes; }
  SwizzledLayout input() const { return {rows, SwizzledLayout::panelBytes}; }
  SwizzledLayout weights() const {
    return rowsAreColumns ? SwizzledLayout{columns, SwizzledLayout::panelBytes}
                          : SwizzledLayout{depth(), columns * elementBytes};
  }
  int stageBytes() const { return input().size() + weights().size(); }
  int tableEntryBytes() const {
    return llvm::alignTo(coordinatesField + 4 * (rank - 1), 8);
  }
  int start() const {
    return llvm::alignTo(rows * tableEntryBytes(),
                         SwizzledLayout::period * SwizzledLayout::panelBytes);
  }
  /// The padding keeps the rows that a warp writes together in different banks.
  int sumsPitch() const { return 4 * (columns + 8); }
  int sharedBytes() const {
    return start() +
           std::max(stages * stageBytes(), slices * rows * sumsPitch());
  }

  /// Pointers into shared memory.
  Expr tableField(Expr row, int field) const;
  Expr sumAt(Expr slice, Expr row, Expr column) const;

  int elementBytes, rank;
  /// The weights are `[n, k]`.
  bool rowsAreColumns;
  int rows, columns, warpRows, stages;
  /// With few rows each warp takes all of the tile, and a slice of the depth.
  int slices;
  /// The four warps multiply as one, each with 16 of every 64 rows.
  bool usesWgmma;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_TILES_H
