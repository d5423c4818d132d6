// Runs the regions of attn.partial on a thread's part of one tile of scores.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_TILEREGIONS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_TILEREGIONS_H

#include "lib/Backend/NVGPU/Attention/TileMask.h"
#include "lib/Backend/NVGPU/Fragment.h"

namespace attn::nvgpu {

class TileRegions {
public:
  /// The results replace the first of `products`. `rows` holds the coordinates
  /// of the thread's rows.
  TileRegions(PartialOp op, const StagedTerms &terms,
              llvm::ArrayRef<Exprs> rows, Expr lane,
              llvm::MutableArrayRef<Fragment> products, const KeyTile &keys);

  /// Gives hidden keys the score `hidden`.
  void applyScoreAndMask(double hidden);
  /// The same for an op with a reduction, whose terms join `totals`.
  void applyScoreAndReduce(Reducer reducer, Rows &totals);
  void applyWeight();

private:
  Score computeScore(int row, int column);

  PartialOp op;
  const StagedTerms &terms;
  llvm::ArrayRef<Exprs> rows;
  llvm::MutableArrayRef<Fragment> products;
  Fragment &scores;
  const KeyTile &keys;
  TileMask mask;
  StagedTerms::Loaded loaded;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_TILEREGIONS_H
