// The kernel of a loop of attn.partial: a block for each task, or a queue.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_ATTENTIONKERNEL_H
#define ATTN_BACKEND_NVGPU_ATTENTION_ATTENTIONKERNEL_H

#include "lib/Backend/NVGPU/KernelBuilder.h"
#include "lib/Target/Target.h"

namespace attn::nvgpu {

/// Reports it if the chip cannot run `op`, which is in the kernel's loop.
mlir::LogicalResult emitAttentionKernel(KernelBuilder &kernel, PartialOp op,
                                        const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_ATTENTIONKERNEL_H
