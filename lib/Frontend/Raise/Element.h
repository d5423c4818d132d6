// One element of a tensor, followed back through the ops that compute it.
//
// A rewrite asks "is this an exponential, and of what?" and gets the same
// answer whether the exporter wrote one op for each step or fused them all, and
// whatever transposes and broadcasts lie between.

#ifndef ATTN_FRONTEND_RAISE_ELEMENT_H
#define ATTN_FRONTEND_RAISE_ELEMENT_H

#include "dialect/AttnDialect.h"
#include "dialect/MapTensors.h"
#include "dialect/Shapes.h"
#include "lib/Sizes/Views.h"

namespace attn {

/// In place of a loop, for a dimension of static size 1.
constexpr int64_t kUnit = -1;

/// Loops are numbers that the rewrite chooses, usually those of the op that it
/// starts from.
struct Element {
  /// The element of `tensor` at loops 0, 1, 2 and so on.
  static Element of(mlir::Value tensor);
  static Element of(mlir::Value tensor, llvm::ArrayRef<int64_t> loops);
  /// A scalar of the body of `op`, at that op's own loops.
  static Element inBody(mlir::linalg::LinalgOp op, mlir::Value scalar);

  /// The same number, at the op that computes it or in the tensor that stores
  /// it.
  Element settled() const;
  /// The same number in the earliest tensor that has it, if any does.
  std::optional<Element> stored() const;

  /// The same number but for rounding, before any changes of its float type.
  Element unconverted() const;

  /// The arith or math op that computes it, if that is one of `Ops`.
  template <typename... Ops>
  bool is() const {
    return llvm::isa_and_present<Ops...>(settled().value.getDefiningOp());
  }
  /// An operand of that op.
  Element operand(unsigned index) const;
  /// The operands of `Op`, which commutes, in both orders. Empty for another
  /// op.
  template <typename Op>
  llvm::SmallVector<std::pair<Element, Element>, 2> bothWays() const {
    if (!is<Op>())
      return {};
    return {{operand(0), operand(1)}, {operand(1), operand(0)}};
  }

  std::optional<double> asNumber() const;
  bool sameAs(const Element &other) const;
  bool runsAlong(int64_t loop) const {
    return loop != kUnit && llvm::is_contained(at, loop);
  }
  bool runsAlongAll(llvm::ArrayRef<int64_t> loops) const;
  /// How an op of `loopCount` loops indexes the tensor.
  mlir::AffineMap getMap(unsigned loopCount) const;

  /// A tensor, or a scalar inside or outside a linalg op.
  mlir::Value value;
  /// The loop along each dimension of the tensor, or of the op around the
  /// scalar.
  Loops at;
};

/// The result of a linalg op that reduces one loop with one op.
struct Reduction {
  /// Names the reduced loop `loop`.
  static std::optional<Reduction> match(const Element &result, int64_t loop);

  mlir::Operation *combiner;
  Element start, term;
  Extent length;
};

/// A dimension that is as long as a loop of `op`.
Extent getExtent(mlir::linalg::LinalgOp op, unsigned loop);

/// Makes `op` read a scalar of its body from a tensor rather than compute it.
void replaceWithInput(mlir::RewriterBase &rewriter, mlir::linalg::GenericOp op,
                      mlir::Value scalar, const Element &input);

/// Gives a number that only a body computes a tensor of its own.
Element materialize(Builder &b, const Element &element);

/// A view of a stored element's tensor, with one dimension for each of `loops`.
/// Where the tensor does not run along one, that dimension is a static 1.
mlir::Value arrange(Builder &b, const Element &element,
                    llvm::ArrayRef<int64_t> loops);

/// The same, as a replacement for the tensor of `model`.
mlir::Value arrangeLike(Builder &b, const Element &element,
                        const Element &model);

} // namespace attn

#endif // ATTN_FRONTEND_RAISE_ELEMENT_H
