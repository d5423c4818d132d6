// The rows of a query tile that one warp owns, from the first key to the store.
// Both key loops are this class and their own way to multiply.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_WARPROWS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_WARPROWS_H

#include "lib/Backend/NVGPU/Attention/StagedTerms.h"
#include "lib/Backend/NVGPU/OutputRows.h"
#include "lib/Backend/Shared/Operands.h"

namespace attn::nvgpu {

struct TileShape;

/// Nothing if the thread's warp has whole rows.
std::optional<ColumnSlice> findSlice(const TileShape &shape, Expr thread);

class WarpRows {
public:
  /// The warp owns `count` rows of the tile, from `first` on. The op has been
  /// through `prepareScore`.
  WarpRows(PartialOp op, const Chip &chip, const Operands &operands, Expr first,
           int count, Expr lane);

  /// The replacement must keep the same state.
  void setNormalizer(std::unique_ptr<const Normalizer> other) {
    normalizer = std::move(other);
  }

  const StagedTerms &getTerms() const { return terms; }

  /// Turns the products of Q and one tile of K, one for each segment, into
  /// weights, which replace the first. Returns the factors that `output` must
  /// take before these weights are added to it.
  ///
  /// The terms must be ready for the tile. `afterTerms` runs as soon as they
  /// may be overwritten.
  Rows weigh(llvm::MutableArrayRef<Fragment> products, const KeyTile &keys,
             llvm::function_ref<void()> afterTerms);

  void rescale(const Rows &factors) { output.rescaleRows(factors); }

  /// Normalises `output` and writes the op's results.
  void finish();

  Carried carried() { return {output, state}; }

  Fragment output;

private:
  Expr getFirstColumn() const { return slice ? slice->first : lane.like(0); }
  bool maySpoil();
  Expr isSpoilt(llvm::ArrayRef<Expr> exists);
  Expr sumAcrossSlices(int row, Expr part) const;
  void storeRow(int row, Expr exists);
  void storeStatistics(int row, Expr exists);

  /// For each of the thread's rows. One past the tile's end is computed, as
  /// regions clamp what they read, but not stored.
  llvm::SmallVector<Exprs> coordinates;
  StagedTerms terms;
  PartialOp op;
  const Operands &operands;
  Expr first, lane;
  std::unique_ptr<const Normalizer> normalizer;
  RowState state;
  /// Known from `finish` on.
  std::optional<ColumnSlice> slice;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_WARPROWS_H
