// The rewrites of attn-raise. Each is small, and right on its own, so a graph
// that only looks like attention keeps its meaning.

#ifndef ATTN_FRONTEND_RAISE_PATTERNS_H
#define ATTN_FRONTEND_RAISE_PATTERNS_H

#include "lib/Frontend/Raise/Element.h"
#include "lib/Sizes/FunctionSizes.h"

namespace attn {

/// A rewrite that builds in front of its op and may compare sizes.
template <typename Op>
using Rewrite = mlir::LogicalResult(Op, mlir::PatternRewriter &, Builder &,
                                    FunctionSizes &);

class Rewrites {
public:
  Rewrites(mlir::RewritePatternSet &patterns, FunctionSizes &sizes)
      : patterns(patterns), sizes(sizes) {}

  /// Of two rewrites for one op, the one added first is tried first. `name` is
  /// for --debug-only.
  template <typename Op>
  void add(llvm::StringLiteral name, Rewrite<Op> *rewrite) {
    patterns.add<Pattern<Op>>(rewrite, sizes, patterns.getContext());
    patterns.getNativePatterns().back()->setDebugName(name);
  }

private:
  template <typename Op>
  struct Pattern : mlir::OpRewritePattern<Op> {
    Pattern(Rewrite<Op> *rewrite, FunctionSizes &sizes,
            mlir::MLIRContext *context)
        : mlir::OpRewritePattern<Op>(context), rewrite(rewrite), sizes(sizes) {}

    mlir::LogicalResult
    matchAndRewrite(Op op, mlir::PatternRewriter &rewriter) const override {
      sizes.forgetOps();
      Builder b(op.getLoc(), rewriter);
      return rewrite(op, rewriter, b, sizes);
    }

    Rewrite<Op> *rewrite;
    FunctionSizes &sizes;
  };

  mlir::RewritePatternSet &patterns;
  FunctionSizes &sizes;
};

/// Copies become views, and two reshapes one that keeps dimensions apart.
void addViewRewrites(Rewrites &rewrites);
/// Contractions become attn.matmul, turned the way that attention wants.
void addProductRewrites(Rewrites &rewrites);
/// Repeated heads become grouped ones. Such a product can no longer be turned.
void addGroupingRewrite(Rewrites &rewrites);
/// Normalised exponentials become attn.softmax.
void addSoftmaxRewrites(Rewrites &rewrites);
/// One of those: a guard against NaN becomes a mark, as Guards.h describes.
void addGuardRewrite(Rewrites &rewrites);
/// A stretch of scores becomes one of what they are made of.
void addStretchRewrite(Rewrites &rewrites);
/// Ops on scores get back the dimensions that an exporter folded together.
void addUnfoldingRewrites(Rewrites &rewrites);

/// Turns each first product so that its columns are the softmax's. This is no
/// rewrite, as two softmaxes might turn one product back and forth for ever.
void orientScores(mlir::func::FuncOp function);

/// An arith or math op on tensors as a linalg.generic, which replaces it.
mlir::linalg::GenericOp generalize(mlir::Operation *elementwise,
                                   mlir::PatternRewriter &rewriter);

/// The elements that `op` multiplies for its result at `at`.
std::pair<Element, Element> getFactors(MatmulOp op, llvm::ArrayRef<int64_t> at,
                                       int64_t depth);

/// Whether `tensor` is made from weights or from a product of two batches of
/// matrices by pointwise ops.
bool isMadeOfScores(mlir::Value tensor);

/// Whether `highest` is the maximum of `element` along `axis`.
bool isMaximumOf(Element highest, const Element &element, int64_t axis);

/// An attn.matmul, with its shape inferred.
MatmulOp createMatmul(Builder &b, mlir::Value lhs, mlir::Value rhs,
                      bool transposeRhs, bool grouped, mlir::Type elementType);

} // namespace attn

#endif // ATTN_FRONTEND_RAISE_PATTERNS_H
