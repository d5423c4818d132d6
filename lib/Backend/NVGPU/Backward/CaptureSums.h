// Adds up the terms of an attn.accumulate, in one of the forms that
// attn-privatize-sums leaves. No other warp touches the same elements.

#ifndef ATTN_BACKEND_NVGPU_BACKWARD_CAPTURESUMS_H
#define ATTN_BACKEND_NVGPU_BACKWARD_CAPTURESUMS_H

#include "lib/Backend/NVGPU/Backward/BackwardShape.h"
#include "lib/Backend/NVGPU/Fragment.h"

namespace attn::nvgpu {

/// The rows that a warp owns, in one matrix.
struct OwnedRows {
  /// The coordinates of the warp's first row, and of the thread's rows.
  Exprs first;
  llvm::SmallVector<Exprs> coordinates;
  /// Whether each of the thread's is before the tile's end.
  Exprs exist;
  Expr lane;
};

class CaptureSum {
public:
  static std::unique_ptr<CaptureSum> of(AccumulateOp op, const TileCode &code,
                                        const BackwardShape &shape,
                                        const OwnedRows &rows);
  virtual ~CaptureSum() = default;

  /// Hidden pairs have terms of 0.
  virtual void add(Fragment &terms, const KeyTile &tile) = 0;
  /// Writes what is left, after the last tile.
  virtual void finish() {}
  virtual Carried carried() { return {}; }
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_BACKWARD_CAPTURESUMS_H
