// Makes an attn.attention that computes a matrix of scores for itself. Every
// fusion of attention and of retention starts here.

#ifndef ATTN_FUSION_CREATEATTENTION_H
#define ATTN_FUSION_CREATEATTENTION_H

#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/MatrixCode.h"
#include "lib/Target/Backend.h"

namespace attn {

/// On what is going to be differentiated, while its attentions are fused.
constexpr llvm::StringLiteral kTrainedAttr = "attn.trained";

struct Head {
  /// What the score region computes.
  mlir::Value scores;
  /// The tensor that the op is made for, whose ops it stands for.
  mlir::Value replaced;
  /// Gives V and the result's sizes. Without it, the first result is idle.
  MatmulOp product;
  bool isNormalized = false;
  /// Whether there is a second result, with a number for each row.
  bool hasRowResult = false;
  /// The type and the layout of the result, which is otherwise f32.
  std::optional<View> output;
};

class AttentionFactory {
public:
  explicit AttentionFactory(const Backend &backend) : backend(backend) {}

  /// The op has only a score region so far, and no user. The error is a Reason.
  llvm::Expected<AttentionOp> create(Builder &b, const Head &head);
  /// The same, for the target's key loops. It reads pages in place, and marks
  /// the matrices that it spares.
  llvm::Expected<AttentionOp> createForKeyLoop(Builder &b, const Head &head);

  /// The graph's own Q Kᵀ, if the last op has exactly that one product.
  MatmulOp getDots() const { return dots; }

private:
  const Backend &backend;
  SpelledSoftmaxes spelled;
  /// Those that the last op computes for itself.
  llvm::SmallVector<mlir::Operation *> matrices;
  MatmulOp dots;
};

/// A matrix of ones with as many rows as `rows` is long.
mlir::Value createOnes(Builder &b, Extent rows, mlir::Type element,
                       int64_t columns = 1);

} // namespace attn

#endif // ATTN_FUSION_CREATEATTENTION_H
