// The kernels whose tasks take a block each. Every function that emits one
// reports it if the chip cannot run the op.

#ifndef ATTN_BACKEND_NVGPU_KERNELS_H
#define ATTN_BACKEND_NVGPU_KERNELS_H

#include "dialect/GradientOps.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Backend/NVGPU/KernelBuilder.h"
#include "lib/Target/Backend.h"

namespace attn::nvgpu {

// For these, `op` is in the kernel's loop.
mlir::LogicalResult emitAttentionKernel(KernelBuilder &kernel, PartialOp op,
                                        const Chip &chip);
mlir::LogicalResult emitBackwardKernel(KernelBuilder &kernel,
                                       PartialBackwardOp op, const Chip &chip);
mlir::LogicalResult emitChunksKernel(KernelBuilder &kernel, ChunksOp op,
                                     const Chip &chip);

/// Nothing if no shape of chunks fits the chip.
std::optional<ChunkShape> chooseChunks(const RecurrenceKind &kind,
                                       const Chip &chip);

/// Leaves parallel loops whose tasks are threads.
void replaceWithTasks(ConvolveOp op);

/// Replaces `op` by a kernel for few rows and a kernel for many, of which each
/// call runs one.
mlir::LogicalResult emitProductKernels(ProductOp op, const Chip &chip,
                                       mlir::SymbolTable &kernels);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_KERNELS_H
