// From kernels in the LLVM dialect to PTX.

#ifndef ATTN_BACKEND_NVGPU_PTX_H
#define ATTN_BACKEND_NVGPU_PTX_H

#include "lib/Target/Target.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn::nvgpu {

/// Compiles a gpu.module. Failures are reported as diagnostics.
mlir::FailureOr<std::string> compileToPtx(mlir::Operation *kernels,
                                          const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PTX_H
