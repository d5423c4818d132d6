// Finds the parts of an attention in a graph.

#ifndef ATTN_FUSION_MATCHATTENTION_H
#define ATTN_FUSION_MATCHATTENTION_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Marks a matrix of queries by keys that a fused op computes for itself. If
/// the marked op stays alive, something else stores that matrix.
constexpr llvm::StringLiteral kScoresAttr = "attn.scores";
/// Marks the softmax or the product of a few queries, which takes no quadratic
/// memory.
constexpr llvm::StringLiteral kBlockAttr = "attn.block";

/// A tensor seen through a transposition: dimension i of the view is dimension
/// `layout[i]` of `tensor`.
struct View {
  explicit View(mlir::Value tensor, mlir::DenseI64ArrayAttr layout = {});

  /// Null for the identity.
  mlir::DenseI64ArrayAttr getLayoutAttr() const;
  /// A negative dimension counts from the end.
  Extent operator[](int64_t dimension) const;
  bool operator==(const View &) const = default;

  mlir::Value tensor;
  llvm::SmallVector<int64_t> layout;
};

/// An operand of a product, seen through transposes and, if `scale` is given,
/// through the constant factors that it then takes.
View viewOf(mlir::Value operand, bool transposed = false,
            double *scale = nullptr);

inline View queryOf(AttentionOp op) {
  return View(op.getQuery(), op.getQueryLayoutAttr());
}
inline View keyOf(AttentionOp op) {
  return View(op.getKey(), op.getKeyLayoutAttr());
}
inline View valueOf(AttentionOp op) {
  return View(op.getValue(), op.getValueLayoutAttr());
}

/// The ops that use the elements of `tensor`, directly or not.
llvm::SetVector<mlir::Operation *> findDependents(mlir::Value tensor);

/// Whether each element of `op`'s result is scalar code on single elements.
bool movesScores(mlir::Operation *op);

/// The products that reach `scores` through pointwise ops, the nearest first.
llvm::SmallVector<MatmulOp> findProductsBehind(mlir::Value scores);

/// The products whose left side is the softmax, perhaps in another type.
llvm::SmallVector<MatmulOp> findProductsAfter(SoftmaxOp softmax);

/// The op that makes the scores by which `product` weighs its right side, if
/// the two look like an attention even without a softmax: Q Kᵀ, or a reduction
/// over pairs of tokens, such as a distance.
mlir::Operation *findPlainScores(MatmulOp product);

/// Records on `fused` the places of the ops that it stands for: those that make
/// `replaced` from its operands and from `inputs`. Its own place stays first.
void recordSources(mlir::Operation *fused, mlir::Value replaced,
                   mlir::ValueRange inputs = {});

} // namespace attn

#endif // ATTN_FUSION_MATCHATTENTION_H
