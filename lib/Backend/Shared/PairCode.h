// The regions of an attn.partial_backward as one piece of scalar code, in which
// what they have in common is computed once: a bias, a tanh, a random draw.

#ifndef ATTN_BACKEND_SHARED_PAIRCODE_H
#define ATTN_BACKEND_SHARED_PAIRCODE_H

#include "dialect/GradientOps.h"
#include "lib/Emit/Regions.h"

namespace attn {

struct PairCode {
  /// Moves the code into the op's `derivative`, after which the op is only fit
  /// to be lowered. That region yields all the results below.
  explicit PairCode(PartialBackwardOp op);

  /// Maps the coordinates and the captures. The caller maps the inputs below.
  void bind(mlir::IRMapping &known, llvm::ArrayRef<Expr> row, Expr key) const;

  mutable PartialBackwardOp op;
  mlir::Region &region;

  // The inputs, as GradientOps.td names them.
  llvm::SmallVector<mlir::Value> products;
  mlir::Value ds, p, dw;

  /// score(products), weight(p) and weight(dw)
  mlir::Value score, weight, dp;
  llvm::SmallVector<mlir::Value> dx;
  llvm::SmallVector<AccumulateOp> accumulations;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_PAIRCODE_H
