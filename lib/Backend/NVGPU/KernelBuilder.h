// Turns one parallel loop into a kernel and its launch.

#ifndef ATTN_BACKEND_NVGPU_KERNELBUILDER_H
#define ATTN_BACKEND_NVGPU_KERNELBUILDER_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn::nvgpu {

/// Adds the module that holds all kernels.
mlir::gpu::GPUModuleOp createKernelModule(mlir::ModuleOp module);

/// `b` emits host code in front of the loop, then the kernel's code between
/// `beginLaunch` and `endLaunch`, and then host code again.
class KernelBuilder {
public:
  KernelBuilder(mlir::scf::ForallOp loop, mlir::SymbolTable &kernels);
  /// For a kernel that replaces no loop, and is launched where `at` stands.
  KernelBuilder(const Builder &at, mlir::SymbolTable &kernels)
      : b(at), kernels(kernels) {}

  void beginLaunch(Expr blocks, int threads, int sharedBytes);
  void endLaunch() { b.setInsertionPointAfter(launch); }
  Expr block() { return {b, launch.getBlockIds().x}; }

  /// Emits a copy of the loop's body. `lower` is called in place of its
  /// attn.partial, and may assign to `variables`.
  void emitTask(Expr task, const Carried &variables = {},
                llvm::function_ref<void(PartialOp)> lower = nullptr);

  /// Moves the kernel into `kernels`, and erases the loop.
  void outline(llvm::StringRef kind, bool usesTensorCores = false);

  Builder b;
  Expr tasks;
  /// The blocks of a tensor-core kernel whose registers must fit a
  /// multiprocessor.
  int residents = 1;

private:
  void emitBlock(mlir::Block &block, mlir::IRMapping &mapping,
                 const Carried &variables,
                 llvm::function_ref<void(PartialOp)> lower);

  mlir::scf::ForallOp loop;
  mlir::SymbolTable &kernels;
  mlir::gpu::LaunchOp launch;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_KERNELBUILDER_H
