// The scalar arithmetic on the γ of a Decaying op.

#ifndef ATTN_DIALECT_DECAY_H
#define ATTN_DIALECT_DECAY_H

#include "dialect/MapTensors.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace attn {

inline Expr isValidGamma(Expr gamma) {
  Expr isPositive = gamma > 0;
  return isPositive & (gamma <= 1);
}

/// log γ in `type`, or NaN for a γ outside (0, 1]. An f64 γ such as 1 − 2⁻³⁶
/// would round to 1 in f32, but its distance from 1 does not round to 0.
inline Expr logOfGamma(Expr gamma, mlir::Type type) {
  Builder &b = gamma.builder();
  Expr near(b, mlir::math::Log1pOp::create(b, (gamma - 1).to(type).value()));
  Expr far = log(gamma.to(type));
  Expr logarithm = select(gamma < 0.5, far, near);
  return select(isValidGamma(gamma), logarithm, NAN);
}

/// γ^age in `type`.
inline Expr decayFactor(Expr gamma, Expr age, mlir::Type type) {
  Expr rate = logOfGamma(gamma, type);
  return exp(age.to(type) * rate);
}

} // namespace attn

#endif // ATTN_DIALECT_DECAY_H
