// From the PTX in a module to a cubin, and to its assembly.

#ifndef ATTN_TARGET_CUDATOOLKIT_H
#define ATTN_TARGET_CUDATOOLKIT_H

#include "lib/Target/Target.h"
#include "mlir/IR/BuiltinOps.h"

namespace attn {

/// The symbol by which lib/Runtime/Cuda.cpp finds the kernels.
constexpr llvm::StringLiteral kPtxName = "attn_rt_ptx";

/// The PTX that attn-embed-ptx left in a module.
llvm::StringRef getEmbeddedPtx(mlir::ModuleOp module);

/// Runs the CUDA Toolkit's ptxas. `log` takes what it says of each kernel's
/// registers.
llvm::Expected<std::string> assemble(llvm::StringRef ptx, const Chip &chip,
                                     std::string *log = nullptr);

/// Runs its nvdisasm.
llvm::Expected<std::string> disassemble(llvm::StringRef cubin);

} // namespace attn

#endif // ATTN_TARGET_CUDATOOLKIT_H
