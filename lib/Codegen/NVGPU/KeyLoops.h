// The two lowerings of attn.partial for NVIDIA chips.

#ifndef ATTN_CODEGEN_NVGPU_KEYLOOPS_H
#define ATTN_CODEGEN_NVGPU_KEYLOOPS_H

#include "dialect/AttnDialect.h"
#include "lib/Codegen/Common/Expr.h"

namespace attn::nvgpu {

/// Emits, at the builder, the code that one block runs for `op`.
void emitMmaKeyLoop(Builder &b, PartialOp op);

/// The TMA descriptors of Q, K and V.
struct TensorMaps {
  mlir::Value query, key, value;
};

/// Emits host code that describes the operands of `op` to TMA.
TensorMaps emitTensorMaps(Builder &b, PartialOp op);

/// Emits a copy of a block's tasks, in which `lower` stands for the
/// attn.partial. The variables are carried from one task to the next.
using TaskEmitter = llvm::function_ref<void(
    const Carried &variables, llvm::function_ref<void(PartialOp)> lower)>;

/// Emits a whole warp-specialised kernel. Each role runs through the tasks.
void emitWgmmaKernel(Builder &b, PartialOp op, const TensorMaps &maps,
                     TaskEmitter forEachTask);

} // namespace attn::nvgpu

#endif // ATTN_CODEGEN_NVGPU_KEYLOOPS_H
