// Weights that are linear in softmaxes, such as P₁ − λ P₂ or P ⊙ G. Each
// softmax then has an attention of its own, which still takes one pass.

#ifndef ATTN_FUSION_SPLITWEIGHTS_H
#define ATTN_FUSION_SPLITWEIGHTS_H

#include "lib/Fusion/MatrixCode.h"

namespace attn {

/// The left side of a product, as a function of the softmaxes in it.
class SplitWeights {
public:
  SplitWeights(Builder &outer, MatmulOp product);

  llvm::SmallVector<SoftmaxOp> getSoftmaxes() const;
  /// Whether it is a sum of softmaxes, each times what no score changes.
  bool isLinear() { return classify(matrix.element) == Degree::Linear; }
  /// Gives `op` the weight region for the term of `softmax`.
  void addTerm(SoftmaxOp softmax, AttentionOp op);

private:
  enum class Degree { Free, Linear, Other };
  using Terms = llvm::DenseMap<mlir::Value, mlir::Value>;

  Degree classify(mlir::Value value);
  Degree classify(mlir::Operation *op);
  mlir::Value project(mlir::Value value, Terms &terms);

  MatrixCode matrix;
  llvm::DenseMap<mlir::Value, Degree> degrees;
};

/// Takes the factors that are the same along a row out of the op's weight
/// region, or out of its score region if it is unnormalized. Returns `result`,
/// which has the op's own layout, times those factors.
mlir::Value hoistRowFactors(Builder &b, AttentionOp op, mlir::Value result);

} // namespace attn

#endif // ATTN_FUSION_SPLITWEIGHTS_H
