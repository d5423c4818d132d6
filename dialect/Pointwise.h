// Ops that compute each element on its own: ours, and upstream's.

#ifndef ATTN_DIALECT_POINTWISE_H
#define ATTN_DIALECT_POINTWISE_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

namespace attn {

/// What a Pointwise op computes one element from.
struct ElementInputs {
  /// For each operand its element, or itself if it is a scalar.
  llvm::ArrayRef<Expr> operands;
  /// Empty unless the op `needsCoordinates`.
  llvm::ArrayRef<Expr> coordinates;
  /// Computes a number once for all elements, outside their code.
  llvm::function_ref<Expr(llvm::function_ref<Expr(Builder &)>)> hoist;

  /// The first operand in f32, unless it is an f64.
  Expr getWideInput() const {
    return operands[0].type().isF64() ? operands[0] : operands[0].toF32();
  }
  Expr getQuery() const;
  Expr getKey() const { return coordinates.back(); }
  /// The offset of a causal mask that is aligned at the bottom right.
  Expr countKeysBeforeQueries(mlir::Value scores) const;
};

/// Whether each element of `op`'s result is scalar code on elements of its
/// operands. Views count.
bool isPointwise(mlir::Operation *op);

/// Whether `op` is an arith or math op on tensors.
bool isElementwiseOnTensors(mlir::Operation *op);

/// Whether `op` is a Pointwise op that applies one function to every element of
/// its first operand, so that it commutes with any view.
bool isUniform(mlir::Operation *op);

/// `bias != −inf`. Looking through selects gives a bias that was made from a
/// boolean its boolean back.
Expr isNotMinusInfinity(Expr bias);

} // namespace attn

#endif // ATTN_DIALECT_POINTWISE_H
