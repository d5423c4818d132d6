// From kernels in the LLVM dialect to PTX, and from PTX to a cubin.

#ifndef ATTN_BACKEND_NVGPU_PTX_H
#define ATTN_BACKEND_NVGPU_PTX_H

#include "lib/Target/Target.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn::nvgpu {

/// Compiles a gpu.module. Failures are reported as diagnostics.
mlir::FailureOr<std::string> compileToPtx(mlir::Operation *kernels,
                                          const Chip &chip);

/// The PTX that attn-embed-ptx left in a module.
llvm::StringRef getEmbeddedPtx(mlir::ModuleOp module);

/// Runs the CUDA Toolkit's ptxas. `log` takes what it says of each kernel's
/// registers.
llvm::Expected<std::string> assemble(llvm::StringRef ptx, const Chip &chip,
                                     std::string *log = nullptr);

/// Runs its nvdisasm.
llvm::Expected<std::string> disassemble(llvm::StringRef cubin);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PTX_H
