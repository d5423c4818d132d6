// Running sums and products.

#ifndef ATTN_DIALECT_CUMULATIVEOPS_H
#define ATTN_DIALECT_CUMULATIVEOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/CumulativeOps.h.inc"

namespace attn {

inline bool isCumulative(mlir::Operation *op) {
  return llvm::isa_and_present<CumSumOp, CumProdOp>(op);
}

/// What either op says.
struct Cumulative {
  explicit Cumulative(mlir::Operation *op);

  mlir::Value input;
  int64_t axis;
  bool isProduct, isExclusive, isReversed;
};

} // namespace attn

#endif // ATTN_DIALECT_CUMULATIVEOPS_H
