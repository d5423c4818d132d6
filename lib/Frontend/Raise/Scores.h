// Which tensors may belong to an attention. These are guesses: they only say
// where a rewrite is worth doing, never whether it is right.

#ifndef ATTN_FRONTEND_RAISE_SCORES_H
#define ATTN_FRONTEND_RAISE_SCORES_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Residual sums lead through a whole model, and scores are never further than
/// this from their product or their softmax.
constexpr size_t kMaxScoreOps = 64;

/// Whether the right side is a batch of matrices, unlike a projection's.
inline bool isBatched(MatmulOp op) {
  return op.getRhs().getType().getRank() > 2;
}

/// Whether `op` is elementwise and does more than move elements.
bool computes(mlir::Operation *op);

/// Whether `tensor` is made from a softmax or a batched product by pointwise
/// ops.
bool isMadeOfScores(mlir::Value tensor);

/// Whether `tensor` is a function of a product that has gone through a softmax,
/// or that has more rows and columns than its depth.
bool isWeighted(mlir::Value tensor);

/// Whether `tensor` is scores, weights, or a statistic of their rows.
bool isOfAttention(mlir::Value tensor);

} // namespace attn

#endif // ATTN_FRONTEND_RAISE_SCORES_H
