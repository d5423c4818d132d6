// The two lowerings of attn.partial for NVIDIA chips.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_KEYLOOPS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_KEYLOOPS_H

#include "dialect/AttnDialect.h"
#include "lib/Backend/NVGPU/Attention/StagedTerms.h"
#include "lib/Backend/NVGPU/Attention/TaskQueue.h"

namespace attn::nvgpu {

/// Emits, at the builder, the code that one block runs for `op`.
void emitMmaKeyLoop(Builder &b, PartialOp op, const Chip &chip);

/// The TMA descriptors of Q, and of K and V unless those are paged.
struct TensorMaps {
  mlir::Value query, key, value;
  /// The rows that one copy of Q fills, as an i32. Where a tile has several
  /// heads, that is a whole number of them.
  Expr queryRows;
};

/// Emits host code that describes the operands of `op` to TMA.
TensorMaps emitTensorMaps(Builder &b, PartialOp op);

/// Emits a copy of one task, in which `lower` stands for the attn.partial and
/// may assign to the variables.
using TaskEmitter =
    llvm::function_ref<void(Expr task, const Carried &variables,
                            llvm::function_ref<void(PartialOp)> lower)>;

/// Emits a whole warp-specialised kernel. Each role runs through the tasks.
void emitWgmmaKernel(Builder &b, PartialOp op, const Chip &chip,
                     const TensorMaps &maps, const TaskQueue &queue,
                     TaskEmitter emitTask);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_KEYLOOPS_H
