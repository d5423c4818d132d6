#ifndef ATTN_BACKEND_NVGPU_BACKWARD_SWEEP_H
#define ATTN_BACKEND_NVGPU_BACKWARD_SWEEP_H

#include "dialect/GradientOps.h"
#include "lib/Backend/NVGPU/Attention/StagingPlan.h"

namespace attn::nvgpu {

// For both, `op` has been through `prepareDerivative`.

StagingPlan planStaging(PartialBackwardOp op, const Chip &chip);

/// Emits, at the builder, the code that one block runs for `op`.
void emitSweep(Builder &b, PartialBackwardOp op, const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_BACKWARD_SWEEP_H
