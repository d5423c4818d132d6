// The scalar code for one term of (Q Kᵀ ⊙ D) V, and the way from parts of that
// code back to tensors.

#ifndef ATTN_FUSION_GATES_WEIGHTCODE_H
#define ATTN_FUSION_GATES_WEIGHTCODE_H

#include "lib/Fusion/Scalarizer.h"
#include "lib/Fusion/Spans.h"

namespace attn {

/// The code goes through whatever depends on both tokens, on a running sum or
/// on positions alone, and reads all else. It goes into the one sum that makes
/// the scores, so a gate for each channel looks like any other.
class WeightCode {
public:
  /// `product` multiplies the weights by V.
  WeightCode(Builder &outer, MatmulOp product);

  bool uses(mlir::Value scalar, Expr coordinate) {
    return (getTraits(scalar) & getTraits(coordinate)) != 0;
  }
  bool usesBoth(mlir::Value x) { return uses(x, query) && uses(x, key); }
  bool usesTokens(mlir::Value x) { return uses(x, query) || uses(x, key); }
  /// Whether `scalar` is computed from an attn.cumsum or attn.cumprod.
  bool usesTotal(mlir::Value scalar);
  /// The op of those two that `scalar` is an element of, or null.
  mlir::Operation *findCumulative(mlir::Value scalar);
  /// What the elements of a tensor outside the code may be.
  Span spanOfTensor(mlir::Value tensor);

  /// A tensor of `scalar` along the batch, `token` and any `last` coordinate.
  /// Unless it `isWhole`, its batch may be one that only divides the product's.
  mlir::Value createTensor(Expr scalar, Expr token, std::optional<Expr> last,
                           bool isWhole = false);
  /// Along `token` and `channel`, or a dimension of 1 if it ignores that.
  mlir::Value createGate(Expr scalar, Expr token);

  mlir::Region region;
  Scalarizer code;
  /// The coordinates after the batch's. `channel` runs along Q's and K's rows,
  /// and `column` along V's.
  Expr query, key, channel, column;
  Expr weight, value;
  /// A factor of `weight` that stands for the sum over `channel`, or null.
  mlir::Value sum;

private:
  using Point = Scalarizer::Point;

  uint64_t getTraits(mlir::Value scalar);
  std::optional<Expr> supply(mlir::Operation *op, Point point);
  std::optional<Expr> openSum(mlir::Operation *op, Point point);
  Expr elementOfRhs(MatmulOp op, Point point, Expr row);
  mlir::Value findStored(mlir::Value scalar, Point axes, bool isWhole);
  mlir::Value compute(Expr scalar, Point axes, bool isWhole);

  Builder &outer;
  Exprs batch;
  /// How long each coordinate is. `channel` may have none, and is then 1 long.
  llvm::SmallDenseMap<mlir::Value, Extent> extents;
  /// The indices of the heads that a grouped product shares.
  llvm::SmallVector<mlir::Value, 2> sharedHeads;
  /// A bit for each coordinate that a value uses, and one for running totals.
  llvm::DenseMap<mlir::Value, uint64_t> traits;
};

/// Whether `tensor` is made by pointwise ops from a running sum or product.
bool comesFromTotal(mlir::Value tensor);

} // namespace attn

#endif // ATTN_FUSION_GATES_WEIGHTCODE_H
