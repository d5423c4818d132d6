// Finds the parts of an attention in a graph. This is the only matcher.

#ifndef ATTN_FUSION_MATCHATTENTION_H
#define ATTN_FUSION_MATCHATTENTION_H

#include "lib/Target/Target.h"

namespace attn {

/// A tensor seen through a transposition: dimension i of the view is dimension
/// `layout[i]` of `tensor`.
struct View {
  explicit View(mlir::Value tensor);

  /// Null for the identity.
  mlir::DenseI64ArrayAttr getLayoutAttr() const;

  mlir::Value tensor;
  llvm::SmallVector<int64_t> layout;
};

/// An operand of a product, seen through transposes and, if `scale` is given,
/// through the constant factors that it then takes.
View viewOf(mlir::Value operand, bool transposed, double *scale);

/// Refuses a width that a GPU's key loops cannot take.
llvm::Error checkGpuWidth(const View &view, llvm::StringRef name);

/// The ops that use the elements of `op`'s results, directly or not.
llvm::SetVector<mlir::Operation *> findDependents(mlir::Operation *op);

/// Refuses a captured tensor that is made from the scores, since reading it
/// would keep all of them in memory.
llvm::Error checkCaptures(MatmulOp dots, llvm::ArrayRef<mlir::Value> captures);

struct AttentionMatch {
  /// Q Kᵀ, the softmax, and the weights times V.
  MatmulOp dots;
  SoftmaxOp softmax;
  MatmulOp product;
  /// May be null.
  LogSumExpOp logSumExp;

  View query, key, value;
  /// The tensor to replace: the product, or its transpose.
  View output;
  /// Not null if `key` and `value` are paged caches.
  mlir::Value pageTable;
  /// Constant factors of Q and K.
  double scale = 1;
};

/// The products that reach `scores` through pointwise ops, the nearest to the
/// first operands first.
llvm::SmallVector<MatmulOp> findProductsBehind(mlir::Value scores);

/// The softmax whose result `tensor` is, perhaps in another type.
SoftmaxOp findSoftmax(mlir::Value tensor);
inline bool isWeights(mlir::Value tensor) { return findSoftmax(tensor); }

/// The products whose left side is the softmax, perhaps in another type.
llvm::SmallVector<MatmulOp> findProductsAfter(SoftmaxOp softmax);

/// The attention that ends in `product`, or else the reason why it cannot fuse.
llvm::Expected<AttentionMatch>
matchAttention(SoftmaxOp softmax, MatmulOp product, const Target &target);

} // namespace attn

#endif // ATTN_FUSION_MATCHATTENTION_H
