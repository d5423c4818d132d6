// Takes a product's sums through the epilogue and the rotation. They come from
// shared memory, so this is one short loop in which a thread has a column to
// itself, and can reach the column that rotation pairs with it.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H
#define ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H

#include "lib/Backend/NVGPU/Product/Tiles.h"

namespace attn::nvgpu {

/// The part of an output that a block has, and the thread in it. All are i32.
struct OutputTile {
  Expr thread, rows, firstColumn, columns;
};

void writeOutput(ProductOp op, unsigned output, const ProductTiles &tiles,
                 const OutputTile &tile);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_WRITEOUTPUT_H
