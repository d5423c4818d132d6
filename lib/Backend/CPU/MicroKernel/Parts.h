// f32 as three bf16 parts, for AMX.
//
// x = x₀ + x₁ + x₂ exactly, each part being 2⁸ times smaller than the last. Of
// the nine products of parts, six are large enough to count. A word holds two
// parts of one element, so three products of words make one of f32:
//
//     (a₀, a₂)·(b₂, b₀) + (a₀, a₁)·(b₁, b₁) + (a₀, a₁)·(b₀, b₀)
//
// In memory a vector of f32 becomes consecutive vectors of such words: two on
// the left of a product, and three on the right.

#ifndef ATTN_BACKEND_CPU_MICROKERNEL_PARTS_H
#define ATTN_BACKEND_CPU_MICROKERNEL_PARTS_H

#include "lib/Backend/CPU/Vectors.h"

namespace attn::cpu {

constexpr int64_t leftPlanes = 2, rightPlanes = 3;

/// Which vector on the left multiplies each of those on the right.
constexpr int64_t leftPlaneFor[rightPlanes] = {0, 1, 1};

/// AMX takes subnormal numbers for zero, and an infinity has no parts. This
/// holds for 0, and for numbers whose parts and products are far from both.
Expr isSplittable(Expr x);

Exprs splitLeft(Expr x);
Exprs splitRight(Expr x);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_MICROKERNEL_PARTS_H
