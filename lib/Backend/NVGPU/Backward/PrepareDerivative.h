// Makes one region of all that a backward kernel does for a query and a key.

#ifndef ATTN_BACKEND_NVGPU_BACKWARD_PREPAREDERIVATIVE_H
#define ATTN_BACKEND_NVGPU_BACKWARD_PREPAREDERIVATIVE_H

#include "dialect/GradientOps.h"

namespace attn::nvgpu {

/// A query's shift, the negated log₂ of its sum, and its D.
constexpr unsigned statisticCount = 3;

/// Afterwards `op` is only fit to be lowered, and its derivative
///
///   takes   Q · K for each segment, dO · V, and the query's statistics;
///   yields  dx for each segment if the op has dQ or dK, the weight if it has
///           dV, and the term of each attn.accumulate.
///
/// In it and in the mask, the coordinate that the task owns comes before the
/// one that it streams.
void prepareDerivative(PartialBackwardOp op);

/// dQ or dK. It may be null.
inline mlir::Value ownGradientOf(PartialBackwardOp op) {
  return op.getStreamsKeys() ? op.getQueryGradient() : op.getKeyGradient();
}

/// Whether the prepared derivative reads dO · V.
inline bool needsValues(PartialBackwardOp op) {
  return !op.getDerivative().getArgument(op.getProductCount()).use_empty();
}

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_BACKWARD_PREPAREDERIVATIVE_H
