// Takes the statistics of a softmax's rows to the threads that need them.

#ifndef ATTN_BACKEND_NVGPU_BACKWARD_STATISTICS_H
#define ATTN_BACKEND_NVGPU_BACKWARD_STATISTICS_H

#include "lib/Backend/NVGPU/Backward/BackwardShape.h"

namespace attn::nvgpu {

/// Those of one matrix. A task that owns queries keeps theirs in registers, and
/// one that streams them passes them through shared memory.
class Statistics {
public:
  /// `rows` holds the coordinates of the thread's rows.
  Statistics(PartialBackwardOp op, const BackwardShape &shape,
             llvm::ArrayRef<Exprs> rows, Expr lane);

  /// Starts to load the thread's share of a tile's.
  void request(const KeyTile &tile);
  /// Writes that share to a stage, which the block may read after a barrier.
  void publish(Expr stage) const;

  /// What the prepared derivative takes, for each row or each column of the
  /// thread's matrix.
  llvm::SmallVector<Exprs> read(Expr stage) const;

  Carried carried() { return {requested}; }

private:
  Exprs loadQuery(Expr query) const;
  Expr pointerTo(Expr stage, unsigned statistic, Expr column) const;

  const BackwardShape &shape;
  mlir::ValueRange buffers;
  Exprs batch;
  Expr lane;
  llvm::SmallVector<Exprs> owned;
  /// Empty unless there are statistics, and they are streamed.
  Exprs requested;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_BACKWARD_STATISTICS_H
