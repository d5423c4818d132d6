// Takes a linalg reduction apart into its terms and the op that combines them.

#ifndef ATTN_FUSION_FOLD_H
#define ATTN_FUSION_FOLD_H

#include "lib/Emit/Expr.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {

/// A linalg op whose body ends in `total = combiner(total, term)`.
class Fold {
public:
  /// For each dimension of a tensor, a loop of the op, or 0 for a unit.
  using Axes = llvm::SmallVector<mlir::AffineExpr>;
  using Conversion = llvm::function_ref<Expr(Expr)>;

  static std::optional<Fold> match(mlir::Operation *op);

  /// The axes of an operand that runs along every loop, in an order that ends
  /// in a reduced one. Only its last two dimensions may change places.
  std::optional<Axes> findRows(mlir::OpOperand &matrix);

  /// A tensor of all terms, made by a pointwise op.
  mlir::Value createTerms(Builder &b, const Axes &axes,
                          Conversion convert = nullptr);
  Expr combine(Expr total, Expr term) const;
  /// Replaces the op, given its terms combined along the last of `axes`.
  void replace(Builder &b, const Axes &axes, mlir::Value rows,
               Conversion convert = nullptr);

  mlir::linalg::LinalgOp op;
  mlir::Operation *combiner;
  mlir::Value term;
};

} // namespace attn

#endif // ATTN_FUSION_FOLD_H
