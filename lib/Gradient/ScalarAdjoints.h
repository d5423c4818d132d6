// Reverse mode over scalar code: the bodies of linalg ops, and so of Pointwise
// ops, and the regions of fused ops.

#ifndef ATTN_GRADIENT_SCALARADJOINTS_H
#define ATTN_GRADIENT_SCALARADJOINTS_H

#include "dialect/Expr.h"
#include "mlir/IR/IRMapping.h"

namespace attn {

/// A cotangent that is `value` where all `guards` hold, and 0 elsewhere.
/// Keeping the guards apart means that what a select leaves out is never
/// multiplied by 0, which would not make a NaN or an infinity go away.
struct Adjoint {
  Expr resolve() const;
  Adjoint where(Expr guard) const;

  /// In f64 for an f64, and else in f32.
  Expr value;
  llvm::SmallVector<mlir::Value, 2> guards;
};

class ScalarAdjoints {
public:
  /// The forward code is what stands before `b` in its block. `sources` are the
  /// values, of that code or from outside, whose gradients are wanted.
  ScalarAdjoints(Builder &b, mlir::ValueRange sources);

  bool wants(mlir::Value value) const { return active.contains(value); }
  void add(mlir::Value value, Adjoint term);
  /// Fails, with an error, at an op that has no rule.
  mlir::LogicalResult sweep();
  /// Nothing if it is 0 everywhere.
  std::optional<Adjoint> of(mlir::Value value) const;

private:
  mlir::LogicalResult applyRule(mlir::Operation *op, const Adjoint &cotangent);

  Builder &b;
  llvm::SmallVector<mlir::Operation *> ops;
  llvm::DenseSet<mlir::Value> active;
  llvm::DenseMap<mlir::Value, Adjoint> adjoints;
};

/// Copies scalar code, but for its terminator and its checks. Each scf.if
/// becomes both of its branches and a select.
void copyScalarCode(Builder &b, mlir::Block &block, mlir::IRMapping &values);

/// Erases the ops of `block` whose results are not needed.
void eraseUnusedCode(mlir::Block &block);

} // namespace attn

#endif // ATTN_GRADIENT_SCALARADJOINTS_H
