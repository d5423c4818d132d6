// What every way of tiling an attn.attention_backward shares.

#ifndef ATTN_TILING_TILEBACKWARD_H
#define ATTN_TILING_TILEBACKWARD_H

#include "dialect/GradientOps.h"
#include "lib/Target/Backend.h"
#include "lib/Tiling/KeyPlan.h"

namespace attn {

/// Where gradients go, in the attention's own order of dimensions.
struct Gradients {
  /// Each may be null.
  mlir::Value query, key, value;
  llvm::SmallVector<mlir::Value> sums;
};

/// An op on memrefs that is being tiled.
struct Backward {
  /// Makes a finite mask part of the op's `mask`, for the rows in which it
  /// leaves no weight.
  explicit Backward(AttentionBackwardOp op);

  std::optional<MaskAnalysis> analyzeMask(Streamed streamed);

  /// One that neither adds nor has `heads`. `tiles` are of `streamed` rows.
  PartialBackwardOp emitPartial(ScheduleAttr schedule, Streamed streamed,
                                const Gradients &to,
                                llvm::ArrayRef<Expr> origin, Expr count,
                                const KeyTiles &tiles);

  AttentionBackwardOp op;
  /// It stands before `op`.
  Builder b;
  mlir::OwningOpRef<AttentionOp> forward;
  /// `output` is dO.
  Buffers buffers;
  Gradients gradients;
};

/// One loop of tasks, each of which takes a block of the scores through all
/// five products.
void tileBackwardInShares(Backward &backward, ScheduleAttr schedule);

/// Two loops, for light tasks: one sums dQ, and the other dK and dV. Each sum
/// must be as attn-privatize-sums leaves it.
mlir::LogicalResult tileBackwardApart(Backward &backward,
                                      const Backend &backend,
                                      llvm::StringRef overrides);

/// Replaces `op`, which is on memrefs.
mlir::LogicalResult tileBackward(AttentionBackwardOp op, const Backend &backend,
                                 llvm::StringRef overrides);

} // namespace attn

#endif // ATTN_TILING_TILEBACKWARD_H
