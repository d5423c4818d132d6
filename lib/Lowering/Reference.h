// The graphs that define an attention and its gradients.

#ifndef ATTN_LOWERING_REFERENCE_H
#define ATTN_LOWERING_REFERENCE_H

#include "dialect/GradientOps.h"
#include "lib/Emit/Expr.h"

namespace attn {

/// The graph of an attention, up to its scores. Each tensor has a matrix for
/// each of the output's.
struct PlainScores {
  PlainScores(Builder &b, AttentionOp op);

  mlir::Value query, key, value;
  /// The scaled product of each segment of Q and K.
  llvm::SmallVector<mlir::Value> products;
  /// A hidden key's is −inf, or 0 without a softmax.
  mlir::Value scores;
};

/// An f32 tensor of `sizes`, full of `number`.
mlir::Value fillFloats(Builder &b, llvm::ArrayRef<Expr> sizes, double number);

/// `results` may differ from the op's own in their floats and static sizes.
void replaceByGraph(Builder &b, mlir::Operation *op, mlir::ValueRange results);

/// Replaces `op`, which is on tensors.
void expandBackward(AttentionBackwardOp op);

} // namespace attn

#endif // ATTN_LOWERING_REFERENCE_H
