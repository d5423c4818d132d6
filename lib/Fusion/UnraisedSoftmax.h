// Finds softmaxes that were never raised to an op, for --require-fusion.

#ifndef ATTN_FUSION_UNRAISEDSOFTMAX_H
#define ATTN_FUSION_UNRAISEDSOFTMAX_H

#include "mlir/IR/Operation.h"

namespace attn {

/// An op in `root` that exponentiates the elements of a matrix product, where
/// the powers are then summed and the matrix is not returned. Null if there is
/// none. It reads attn, linalg, arith and TOSA ops.
mlir::Operation *findUnraisedSoftmax(mlir::Operation *root);

} // namespace attn

#endif // ATTN_FUSION_UNRAISEDSOFTMAX_H
