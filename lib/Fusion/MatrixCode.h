// The scalar code for one element of a matrix of queries by keys.

#ifndef ATTN_FUSION_MATRIXCODE_H
#define ATTN_FUSION_MATRIXCODE_H

#include "dialect/Axes.h"
#include "lib/Fusion/Scalarizer.h"

namespace attn {

/// Each softmax as exponentials, row maxima and row sums, written once.
using SpelledSoftmaxes = llvm::DenseMap<SoftmaxOp, mlir::Value>;

/// Goes up from a matrix through pointwise ops and short reductions, as far as
/// the products and softmaxes that have a row for each query and a column for
/// each key, or the other way round.
class MatrixCode {
public:
  struct Leaf {
    mlir::Operation *op;
    /// Whether its rows are the keys.
    bool isTransposed;
    /// Whether it is read anywhere but at the code's own coordinates.
    bool isMoved;
    Exprs point;
    /// Takes the place of its element in the code.
    mlir::Value standIn;
  };

  /// The code has `rank` coordinates, and `shape` ends in the static numbers of
  /// queries and keys. With `spelled`, it goes on through softmaxes.
  MatrixCode(Builder &outer, mlir::Value matrix, unsigned rank,
             llvm::ArrayRef<int64_t> shape, SpelledSoftmaxes *spelled);

  /// The element of a product, term by term.
  Expr multiply(MatmulOp op, Scalarizer::Point point);
  /// Whether one of `indices` depends on a coordinate, counted from the end.
  bool uses(Scalarizer::Point indices, int64_t axis);
  /// Whether the code reads a stored matrix of floats.
  bool readsMatrix();

  mlir::Region region;
  Scalarizer code;
  /// In f32. The region has no terminator yet.
  Expr element;
  llvm::SmallVector<Leaf> leaves;
  /// The softmaxes and reductions that the code went through.
  llvm::SmallVector<mlir::Operation *> passed;

private:
  using Point = Scalarizer::Point;

  std::optional<Expr> supply(mlir::Operation *op, Point point);
  std::optional<Expr> unroll(mlir::Operation *op, Point point);
  bool isAt(mlir::Value matrix, Point point, bool isTransposed) const;
  bool spansMatrix(Point point) {
    return uses(point, kRows) && uses(point, kColumns);
  }
  std::optional<Leaf> findLeaf(mlir::Operation *op, Point point);

  Builder &outer;
  llvm::ArrayRef<int64_t> shape;
  SpelledSoftmaxes *spelled;
  bool isUnrolling = false, isComplete = false;
};

/// The most terms of a product that are worth computing for each score.
constexpr int64_t kMaxUnrolledProduct = 8;

} // namespace attn

#endif // ATTN_FUSION_MATRIXCODE_H
