// The rows of a query tile that one warp owns, from the first key to the store.
// Both key loops are this class and their own way to multiply.

#ifndef ATTN_CODEGEN_NVGPU_WARPROWS_H
#define ATTN_CODEGEN_NVGPU_WARPROWS_H

#include "lib/Codegen/Common/Operands.h"
#include "lib/Codegen/Common/Regions.h"
#include "lib/Codegen/NVGPU/Fragment.h"

namespace attn::nvgpu {

class WarpRows {
public:
  /// The warp owns `count` rows of the tile, from `first` on. The op has been
  /// through `prepareScore`.
  WarpRows(PartialOp op, const Operands &operands, Expr first, int count,
           Expr lane);

  /// Turns the products of Q and one tile of K into weights. Returns the
  /// factors that `output` must take before these weights are added to it.
  Rows softmax(Fragment &products, const KeyTile &keys);

  /// Applies such factors, unless all of the warp's are 1. The branch also
  /// keeps ptxas from mixing this with the next product, which makes it spill.
  void rescale(const Rows &factors);

  /// Normalises `output` and writes the op's results.
  void finish();

  Carried carried() { return {output, state}; }

  Fragment output;

private:
  void maskThroughBits(Fragment &scores, Expr firstKey);
  void storeRow(int row);
  void storeStatistics(int row);

  PartialOp op;
  const Operands &operands;
  Expr lane;
  Normalizer normalizer;
  SoftmaxState state;
  /// For each of the thread's rows. One past the tile's end is computed, as
  /// regions clamp what they read, but not stored.
  llvm::SmallVector<Exprs> coordinates;
  Exprs exists;
};

} // namespace attn::nvgpu

#endif // ATTN_CODEGEN_NVGPU_WARPROWS_H
