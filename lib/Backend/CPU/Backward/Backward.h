#ifndef ATTN_BACKEND_CPU_BACKWARD_BACKWARD_H
#define ATTN_BACKEND_CPU_BACKWARD_BACKWARD_H

#include "dialect/GradientOps.h"
#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"

namespace attn::cpu {

/// What multiplies in all five products.
MicroKernel chooseKernel(PartialBackwardOp op, const Simd &simd);

/// The op streams queries, adds to gradients of f32, and has no `heads`.
void emitBackward(Builder &b, PartialBackwardOp op, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_BACKWARD_BACKWARD_H
