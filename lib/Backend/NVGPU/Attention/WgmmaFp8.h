// Hopper's key loop on the stored fp8 numbers of Q, K and V.
//
// The scales of Q and K multiply the scores, and those of V the weights or the
// result. wgmma cannot transpose fp8, so the producers transpose V. They also
// order its keys as a thread holds its weights, which thus stay where they are.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_WGMMAFP8_H
#define ATTN_BACKEND_NVGPU_ATTENTION_WGMMAFP8_H

#include "lib/Backend/NVGPU/Attention/WgmmaRoles.h"
#include "lib/Backend/NVGPU/Fragment.h"
#include "lib/Backend/NVGPU/ScaledBytes.h"

namespace attn::nvgpu {

/// The tiles, and their places in shared memory.
struct Fp8Tiles {
  /// Nothing unless the schedule has `fp8`, and that can serve.
  static std::optional<Fp8Tiles> find(PartialOp op, const Chip &chip);
  /// Why it cannot; null if it can.
  static const char *whyNot(PartialOp op, const Chip &chip);

  Fp8Tiles(PartialOp op, const Chip &chip);

  SwizzledLayout queries() const { return {shape.queryTile, shape.keyWidth}; }
  SwizzledLayout keys() const { return {shape.keyTile, shape.keyWidth}; }
  SwizzledLayout storedValues() const {
    return {shape.keyTile, shape.valueWidth};
  }
  SwizzledLayout values() const {
    return {shape.paddedValueWidth(), shape.keyTile};
  }
  /// Moves the rings' stages to those places.
  void place(Rings &rings) const;
  /// The byte offset of the scales of a tile of K or of V.
  Expr scalesOf(unsigned operand, Expr tile) const;

  /// Whether the scale of an operand differs along its rows or its columns.
  bool varies(unsigned operand, int64_t axis) const;
  /// Of K or V, in the task's head.
  Expr scaleAt(const Operands &operands, unsigned operand, Expr key,
               Expr column) const;

  mutable PartialOp op;
  TileShape shape;
  /// For Q, K and V.
  llvm::SmallVector<ScaledBytes, 0> bytes;
  int storedOffset, scalesOffset, sharedBytes;
};

/// A task's part for each of four warps.
void produceFp8Tiles(const Fp8Tiles &tiles, const TensorMaps &maps,
                     Rings &rings, Expr warp);

/// What a consumer's warp does otherwise than on 16 bits.
class Fp8Rows {
public:
  Fp8Rows(Fp8Tiles fp8, const Operands &operands, Expr firstRow, Expr lane);

  /// A softmax whose weights fill the range of e4m3, or null if the op has
  /// regions that must see their true sizes.
  std::unique_ptr<const Normalizer> createSoftmax();

  void scaleScores(Fragment &scores, Expr tile) const;
  /// output = output · factors + weights · V, for a tile of V at `offset`.
  void addOutput(Fragment &output, const Rows &factors, Fragment &weights,
                 Expr tile, Expr offset) const;
  /// Applies a scale of V that all keys share.
  void finish(Fragment &output) const;

  const Fp8Tiles tiles;

private:
  void scaleByKeys(Fragment &matrix, unsigned operand, Expr tile) const;

  Builder &b;
  const Operands &operands;
  Expr lane;
  Rows queryScales;
  /// With that softmax: whether it takes the scales of Q upon itself, and what
  /// a row's weights of the current tile are in units of.
  std::optional<Expr> softmaxScales;
  Rows softmaxUnits;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_WGMMAFP8_H
