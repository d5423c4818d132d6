// The CPU's kernel for the short convolution.

#ifndef ATTN_BACKEND_CPU_RECURRENCE_CONVOLUTION_H
#define ATTN_BACKEND_CPU_RECURRENCE_CONVOLUTION_H

#include "dialect/RecurrenceOps.h"
#include "lib/Backend/CPU/Simd.h"

namespace attn::cpu {

/// Replaces `op` by a loop of tasks.
void lowerConvolution(ConvolveOp op, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_RECURRENCE_CONVOLUTION_H
