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
/// Sums of products become attn.matmul.
void addContractionRewrite(Rewrites &rewrites);
/// Products skip copies of their operands, and have the weights on the left.
void addProductRewrites(Rewrites &rewrites);
/// Repeated heads become grouped ones. Such a product can no longer be turned.
void addGroupingRewrite(Rewrites &rewrites);
/// Normalised exponentials become attn.softmax.
void addSoftmaxRewrites(Rewrites &rewrites);
/// One of those: a guard against NaN becomes a mark, as Guards.h describes.
void addGuardRewrite(Rewrites &rewrites);
/// A slice or a stretch of scores becomes one of what they are made of.
void addSliceRewrites(Rewrites &rewrites);
/// Removes what those rewrites note on the slices that they make.
void dropSliceMarks(mlir::func::FuncOp function);
/// A column of padding beside scores becomes a concatenation.
void addPaddingRewrite(Rewrites &rewrites);
/// Ops on scores get back the dimensions that an exporter folded together.
void addUnfoldingRewrites(Rewrites &rewrites);

/// Leaves no view between the ops on the scores of each attention. This is no
/// rewrite, as two attentions might turn one product back and forth for ever.
void straightenScores(mlir::func::FuncOp function, FunctionSizes &sizes);

/// An arith or math op on tensors as a linalg.generic, which replaces it.
mlir::linalg::GenericOp generalize(mlir::Operation *elementwise,
                                   mlir::PatternRewriter &rewriter);

/// Whether `highest` is the maximum of `element` along `axis`.
bool isMaximumOf(Element highest, const Element &element, int64_t axis);

} // namespace attn

#endif // ATTN_FRONTEND_RAISE_PATTERNS_H
