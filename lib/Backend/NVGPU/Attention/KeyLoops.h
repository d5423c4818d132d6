// The two lowerings of attn.partial for NVIDIA chips.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_KEYLOOPS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_KEYLOOPS_H

#include "lib/Backend/NVGPU/KernelBuilder.h"
#include "lib/Target/Target.h"

namespace attn::nvgpu {

/// Both need this first. Afterwards the score region takes the bare products of
/// Q and K, and `scale` is a positive factor on its result, which softmax folds
/// into its exponent. Without a softmax it is 1.
void prepareScore(PartialOp op);

/// Lets what depends on `scores` be as inexact as `operands` of Q's type allow.
/// The rest, such as a bucket's index, stays exact.
void allowFastInstructions(mlir::ValueRange scores, mlir::Type operands,
                           bool unnormalized);

/// Emits, at the builder, the code that one block runs for `op`.
void emitMmaKeyLoop(Builder &b, PartialOp op, const Chip &chip);

/// Emits the launch of a whole warp-specialised kernel.
void launchWgmmaKernel(KernelBuilder &kernel, PartialOp op, const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_KEYLOOPS_H
