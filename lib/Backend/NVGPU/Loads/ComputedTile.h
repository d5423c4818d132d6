// Fills a shared tile from a load region, in two steps, so that the bytes of
// one tile are on their way while another is multiplied.
//
// `request` copies what the region will read, as it is stored, into a staging
// area. `convert` then gives each lane a row, and runs the region for each of
// its columns. A column is thus a constant, and so is every offset, shift and
// choice that follows from it.

#ifndef ATTN_BACKEND_NVGPU_LOADS_COMPUTEDTILE_H
#define ATTN_BACKEND_NVGPU_LOADS_COMPUTEDTILE_H

#include "lib/Backend/NVGPU/Loads/RowCode.h"
#include "lib/Backend/NVGPU/SharedTile.h"

namespace attn::nvgpu {

class ComputedTile {
public:
  /// `threads` adjacent threads do the work, in whole warps.
  ComputedTile(LoadPlan plan, int threads)
      : plan(std::move(plan)), threads(threads) {}

  /// The coordinates in the operand of a row's first element. They lie within
  /// it, so rows past its end repeat another.
  using Locate = llvm::function_ref<Exprs(Expr row)>;

  /// What a thread keeps between the two steps, such as the scale of its row.
  using Held = llvm::SmallVector<Exprs, 1>;
  /// Zeros in its place, for a branch or a loop to carry.
  Held holdNothing(Builder &b) const;

  /// Starts copies into the plan's `stagingBytes` from the offset `staging` on,
  /// which is a multiple of 16. It does not commit them.
  void request(Expr staging, Locate locate, Held &held) const;

  /// Writes all of `tile`, with zeros past the operand's width. The threads
  /// must have waited for their copies and met at a barrier. They must meet
  /// again before `tile` is read, or `staging` is used anew.
  void convert(Expr staging, Locate locate, const Held &held,
               const SharedTile &tile) const;

  /// In place of both steps, if the plan `isCopy`: starts copies into `tile`.
  void copyAsync(Locate locate, const SharedTile &tile) const;

  /// In place of `convert`, if the rows are a multiple of the threads. Thread t
  /// has row `t + round · threads`.
  RowCode getRow(Expr staging, Locate locate, const Held &held,
                 int round) const;

  LoadPlan plan;

private:
  int threads;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_LOADS_COMPUTEDTILE_H
