// Hopper's copies of whole tiles, which one thread asks for.

#ifndef ATTN_BACKEND_NVGPU_TMA_H
#define ATTN_BACKEND_NVGPU_TMA_H

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Backend/NVGPU/Ring.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

/// A tensor as TMA knows it. Its rows are dense and start on 16 bytes.
class TensorMap {
public:
  static constexpr int maxRank = 5;

  TensorMap() = default;
  /// Emits host code. A copy takes `rows` rows from each of `matrices`
  /// neighbouring matrices; both are i32.
  TensorMap(const Strided &memory, Expr rows, Expr matrices);

  /// Starts to copy the panels of a tile to `offset` in shared memory. `corner`
  /// has the i32 coordinates of its first element. What lies outside the tensor
  /// arrives as zeros, and counts among the bytes that `done` expects.
  void copy(llvm::ArrayRef<Expr> corner, SwizzledLayout layout, Expr offset,
            const MBarrier &done) const;

private:
  mlir::Value map;
  int elementBytes = 0;
};

/// One matrix of a tensor, from which a warp asks for tiles of whole rows.
struct TileSource {
  /// Arrives on `done`, and starts to copy a tile from `firstRow` on.
  void copy(Expr firstRow, Expr offset, const MBarrier &done) const;
  /// The same into a ring, as soon as the tile's stage is free.
  void produce(Expr firstRow, const Ring &ring, Expr tile) const;

  TensorMap map;
  Exprs batch;
  SwizzledLayout layout;
  /// Those of the layout that a copy fills.
  Term rows = layout.rows;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_TMA_H
