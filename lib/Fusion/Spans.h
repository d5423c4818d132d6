// Scalar code on intervals, which tells where a weight is 0.
//
// Masks select, so what is unknown counts as finite where it meets an infinity
// in a sum, or a zero in a product.

#ifndef ATTN_FUSION_SPANS_H
#define ATTN_FUSION_SPANS_H

#include "mlir/IR/Operation.h"

#include <cmath>

namespace attn {

/// A boolean is 0 or 1.
struct Span {
  double low = -INFINITY, high = INFINITY;

  bool is(double number) const { return low == number && high == number; }
  bool isPoint() const { return low == high; }
  bool isInfinity() const { return isPoint() && std::isinf(low); }
  Span operator-() const { return {-high, -low}; }
};

/// All that the type of `value` allows.
Span unknownSpan(mlir::Value value);
/// What `op` may give for operands within `x`.
Span evaluateOnSpans(mlir::Operation *op, llvm::ArrayRef<Span> x);

} // namespace attn

#endif // ATTN_FUSION_SPANS_H
