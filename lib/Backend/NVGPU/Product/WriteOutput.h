// Takes a product's sums through the epilogue and the rotation. They come from
// shared memory, so this is one short loop in which a thread has a column to
// itself, and can reach the column that rotation pairs with it.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H
#define ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H

#include "dialect/ProductOps.h"
#include "lib/Backend/NVGPU/Product/Tiles.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

struct OutputWriter {
  void write();

  /// The offset of a column from the start of its row.
  Expr locateColumn(const Strided &memory, Expr column);
  Expr finalElement(Expr row, Expr column);
  /// The element before rotation. `at` holds the coordinates of `row`.
  Expr applyEpilogue(Expr row, llvm::ArrayRef<Expr> at, Expr column);
  Expr rotate(Expr row, llvm::ArrayRef<Expr> at, Expr column);

  Builder &b;
  ProductOp op;
  unsigned output;
  const ProductTiles &tiles;
  /// The thread, and the part of the output that its block has. All are i32.
  Expr thread, rows, firstColumn, columns;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H
