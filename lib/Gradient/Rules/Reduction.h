#ifndef ATTN_GRADIENT_RULES_REDUCTION_H
#define ATTN_GRADIENT_RULES_REDUCTION_H

#include "lib/Gradient/Adjoints.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {

/// How one output of a structured op with reduction loops takes in its terms.
class ReducedOutput {
public:
  ReducedOutput(mlir::linalg::LinalgOp op, mlir::OpOperand &init);

  /// Whether each step adds to the total something that does not depend on it.
  bool isSum() const { return isSum(yielded); }
  /// The rule of a maximum, a minimum or a product.
  mlir::LogicalResult differentiate(mlir::Value cotangent, Adjoints &adjoints);

private:
  bool isSum(mlir::Value value) const;

  mlir::linalg::LinalgOp op;
  mlir::OpOperand &init;
  mlir::Value total, yielded;
  /// The values of the body that depend on any total so far.
  llvm::DenseSet<mlir::Value> carried;
};

} // namespace attn

#endif // ATTN_GRADIENT_RULES_REDUCTION_H
