// Loops that fill buffers element by element, outside any key loop.

#ifndef ATTN_TILING_STOREROWS_H
#define ATTN_TILING_STOREROWS_H

#include "lib/Emit/RowEpilogue.h"

namespace attn {

/// Gives an f32, within the body of a map over a buffer.
using ComputeElement = llvm::function_ref<Expr()>;

void fillBuffer(Builder &b, mlir::Value buffer, ComputeElement compute);

/// A new f32 buffer.
mlir::Value allocateFloats(llvm::ArrayRef<Expr> sizes);
/// The same, filled likewise.
mlir::Value tabulate(llvm::ArrayRef<Expr> sizes, ComputeElement compute);

/// Fills `output` with what `epilogue` makes of the rows that `compute` gives.
void storeRows(Builder &b, mlir::Value output, const RowEpilogue &epilogue,
               ComputeElement compute);

} // namespace attn

#endif // ATTN_TILING_STOREROWS_H
