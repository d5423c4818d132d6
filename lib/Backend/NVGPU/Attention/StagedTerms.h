// Takes the terms of a StagingPlan into a warp's shared memory, and from there
// to the threads that evaluate the score, mask and weight regions.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_STAGEDTERMS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_STAGEDTERMS_H

#include "lib/Backend/NVGPU/Attention/StagingPlan.h"

namespace attn::nvgpu {

class StagedTerms {
public:
  /// Gives the coordinates of a row of the tile.
  using Locate = std::function<Exprs(Expr row)>;

  /// The tile starts at `origin`. The warp owns its rows from `first` on, and
  /// the thread those with the coordinates `rows`.
  StagedTerms(StagingPlan staging, Exprs origin, Locate locate, Expr first,
              Expr lane, llvm::ArrayRef<Exprs> rows);

  /// Starts to copy the rows of tables for a step, if there is such a step.
  /// The caller commits the copies, and waits for them.
  void requestRows(Expr step) const;
  /// Computes the terms that vary by key or by diagonal.
  void fillLines(const KeyTile &keys) const;

  /// The values of the stages that a thread has loaded in the current block,
  /// by row and slot. At (−1, −1) is the lane that their addresses come from.
  using Loaded = std::map<std::tuple<const Stage *, int, int>, Expr>;

  /// The terms of `region` that need not be computed for one element of the
  /// thread's own matrix.
  mlir::IRMapping recall(mlir::Region &region, int row, int column,
                         Loaded &loaded) const;

  const StagingPlan plan;

private:
  Expr fetch(const Stage &stage, int row, int column, Loaded &loaded) const;
  void copyRows(const Stage &stage, const KeyTile &keys) const;
  Expr offsetOf(const Stage &stage) const;
  SwizzledLayout layoutOf(const Stage &stage) const {
    return {count, stage.length * stage.elementBytes()};
  }

  Exprs tileOrigin;
  Locate locate;
  Expr first, lane;
  int count;
  /// The plan's row terms, for each of the thread's rows.
  llvm::SmallVector<Exprs> rowValues;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_STAGEDTERMS_H
