// The backward pass of a recurrence is made of recurrences, so it runs on the
// forward kernels of every target, in linear time.
//
// With aₜ the decay, uₜ = βₜ rₜ the update and S̃ₜ = aₜ Sₜ₋₁, the cotangent of
// the state runs against time:
//
//   Eₜ₋₁ = aₜ (Eₜ + qₜ doₜᵀ − kₜ pₜᵀ),   duₜ = (Eₜ + qₜ doₜᵀ)ᵀ kₜ
//
// where p is β du under the delta rule, and else 0. E is the difference of two
// states: one adds q doᵀ, and the other follows the delta rule, with du as its
// residual. Then
//
//   dq = S̃ do + (u · do) k        dv = β du
//   dk = E u − S̃ p + (u · do) q   dβ = r · du
//
// and the log gate's gradient falls, from each token to the next, by
//
//   q ∘ S̃ do − k ∘ (E u + S̃ p).
//
// Every term of that has passed a gate, so rounding fades as the gate closes.
// The sum starts again at the end of each block, from E ∘ S, so that rounding
// does not grow with the length either.

#ifndef ATTN_GRADIENT_RECURRENCE_BACKWARD_H
#define ATTN_GRADIENT_RECURRENCE_BACKWARD_H

#include "lib/Gradient/Recurrence/Streams.h"

namespace attn {

class Adjoints;

/// A recurrence with no norm, no epilogue and no region, and its cotangents.
struct PlainRecurrence {
  View query, key, value;
  std::optional<View> gate, beta, state;
  /// ±1 for each matrix, by which its decay is multiplied. Not with a state.
  std::optional<View> sign;
  std::optional<View> ofOutput, ofFinalState;
  /// Null unless there are any.
  mlir::Value sequences, offset;
  /// That of the output.
  Exprs batch;
  double queryScale, keyScale;
  bool delta;
};

/// Adds the gradients of the operands.
void runBackwardPasses(const PlainRecurrence &recurrence, Adjoints &adjoints);

} // namespace attn

#endif // ATTN_GRADIENT_RECURRENCE_BACKWARD_H
