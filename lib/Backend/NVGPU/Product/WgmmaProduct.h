// The roles of a product's kernel on Hopper. The first warpgroup brings tiles
// of both factors into a ring. Each of the other two multiplies 64 of every 128
// rows, and each warp writes its own rows while the next tiles arrive.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_WGMMAPRODUCT_H
#define ATTN_BACKEND_NVGPU_PRODUCT_WGMMAPRODUCT_H

#include "lib/Backend/NVGPU/Product/ComputedFactors.h"
#include "lib/Backend/NVGPU/Product/WriteOutput.h"
#include "lib/Backend/NVGPU/Ring.h"
#include "lib/Backend/NVGPU/ScaledBytes.h"
#include "lib/Target/Target.h"

namespace attn::nvgpu {

/// The sizes of a block's tiles, and their places in shared memory: the stages,
/// each warp's sums, two areas for the stored bytes of computed factors, and
/// the barriers.
struct WgmmaTiles {
  static constexpr int consumerWarps = 8, partRows = 16 * consumerWarps;

  WgmmaTiles(ProductOp op, const Chip &chip);

  /// In elements.
  int depth() const { return SwizzledLayout::panelBytes / elementBytes; }
  /// One part of the input's tile.
  static SwizzledLayout input() {
    return {partRows, SwizzledLayout::panelBytes};
  }
  SwizzledLayout weights() const {
    return rowsAreColumns ? SwizzledLayout{columns, SwizzledLayout::panelBytes}
                          : SwizzledLayout{depth(), columns * elementBytes};
  }
  int weightsOffset() const { return parts * input().size(); }
  int sumsOffset() const { return ring.stages * ring.stageBytes; }
  int stagingOffset() const {
    return sumsOffset() + consumerWarps * sums.size();
  }
  int sharedBytes() const { return ring.barriersEnd(); }

  /// The input and each weight, if their stored bytes are multiplied.
  llvm::SmallVector<ScaledBytes, 0> bytes;
  /// The weights are `[n, k]`.
  bool rowsAreColumns;
  int elementBytes, columns;
  /// A tile has at most so many times `partRows`.
  int parts;
  /// Of one warp.
  SumsLayout sums;
  /// Unless those are `bytes`.
  std::optional<ComputedFactors> computed;
  Ring ring;
};

/// One consumer warp's part of a task, whose first tile in the ring has the
/// number `firstTile`.
void consumeProduct(ProductOp op, const WgmmaTiles &tiles,
                    const ProductTask &task, Expr firstTile, Expr steps,
                    Expr warp);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_WGMMAPRODUCT_H
