// The way out of a kernel for the rows of a Fragment: an epilogue, and a store.

#ifndef ATTN_BACKEND_NVGPU_OUTPUTROWS_H
#define ATTN_BACKEND_NVGPU_OUTPUTROWS_H

#include "lib/Backend/NVGPU/Fragment.h"
#include "lib/Emit/RowEpilogue.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

/// The columns that a warp has of rows that it shares with others. All slices
/// are equally wide, so the last may begin among its neighbour's columns.
struct ColumnSlice {
  /// Which of the warps this is, and the column at which its matrix starts.
  Expr number, first;
  /// The columns that it answers for.
  Expr begin, end;
};

/// One row of a thread's own matrix, which it shares with three other lanes.
struct OutputRow {
  /// Rewrites the row in place. Every lane of the warp must run this.
  void applyEpilogue(const RowEpilogue &epilogue,
                     llvm::ArrayRef<Expr> coordinates, Expr firstColumn) const;

  /// Stores the row at `coordinates` of `output`, if it `exists`.
  void store(const Strided &output, llvm::ArrayRef<Expr> coordinates,
             Expr exists) const;

  Fragment &matrix;
  int row;
  /// The columns that are no padding.
  int width;
  Expr lane;
  /// If the matrix has only some of those. A norm then needs the second.
  std::optional<ColumnSlice> slice = std::nullopt;
  llvm::function_ref<Expr(Expr)> sumAcrossSlices = nullptr;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_OUTPUTROWS_H
