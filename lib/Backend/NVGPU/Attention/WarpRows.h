// The rows of a query tile that one warp owns, from the first key to the store.
// Both key loops are this class and their own way to multiply.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_WARPROWS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_WARPROWS_H

#include "lib/Backend/NVGPU/Attention/StagedTerms.h"
#include "lib/Backend/NVGPU/Fragment.h"

namespace attn::nvgpu {

class WarpRows {
public:
  /// The warp owns `count` rows of the tile, from `first` on. The op has been
  /// through `prepareScore`.
  WarpRows(PartialOp op, const Chip &chip, const Operands &operands, Expr first,
           int count, Expr lane);

  /// Turns the products of Q and one tile of K into scores. `terms` must be
  /// ready for that tile.
  void applyRegions(Fragment &products, const KeyTile &keys);

  /// Turns scores into weights. Returns the factors that `output` must take
  /// before these weights are added to it.
  Rows normalize(Fragment &scores);

  /// Applies such factors, unless all of the warp's are 1. The branch also
  /// keeps ptxas from mixing this with the next product, which makes it spill.
  void rescale(const Rows &factors);

  /// Normalises `output` and writes the op's results.
  void finish();

  Carried carried() { return {output, state}; }

  Fragment output;

private:
  /// For each of the thread's rows. One past the tile's end is computed, as
  /// regions clamp what they read, but not stored.
  llvm::SmallVector<Exprs> coordinates;

public:
  const StagedTerms terms;

private:
  void maskThroughBits(Fragment &scores, Expr firstKey);
  Expr isSpoilt();
  void storeRow(int row);
  void storeStatistics(int row);

  PartialOp op;
  const Operands &operands;
  Expr first, lane;
  Normalizer normalizer;
  SoftmaxState state;
  Exprs exists;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_WARPROWS_H
