#include "lib/Backend/NVGPU/Ptx.h"

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Target/MachineCode.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/MC/TargetRegistry.h"

#include <fmt/format.h>

using namespace llvm;

namespace attn::nvgpu {

/// Upstream refuses or drops these two attributes on a gpu.func, so a tensor
/// map arrives here as the only kind of parameter that states its alignment.
static void passTensorMapsByValue(Module &module) {
  LLVMContext &context = module.getContext();
  Type *type = ArrayType::get(Type::getInt8Ty(context), tensorMapBytes);
  for (Function &kernel : module)
    for (Argument &argument : kernel.args())
      if (!kernel.isDeclaration() && argument.getType()->isPointerTy() &&
          argument.getParamAlign() == Align(tensorMapAlignment)) {
        argument.addAttr(Attribute::getWithByValType(context, type));
        argument.addAttr(Attribute::get(context, "nvvm.grid_constant"));
      }
}

/// sm_89 converts fp8 only from PTX 8.1 on. Other kernels keep older drivers.
static unsigned findPtxVersion(const Module &module, const Chip &chip) {
  bool convertsFloat8 = any_of(module, [](const Function &function) {
    StringRef name = function.getName();
    return function.isIntrinsic() &&
           (name.contains("e4m3") || name.contains("e5m2"));
  });
  return std::max(chip.ptxVersion, convertsFloat8 ? 81U : 0U);
}

FailureOr<std::string> compileToPtx(mlir::Operation *kernels,
                                    const Chip &chip) {
  LLVMContext context;
  std::unique_ptr<Module> module =
      mlir::translateModuleToLLVMIR(kernels, context, "attn");
  if (!module)
    return failure();

  passTensorMapsByValue(*module);

  Triple triple("nvptx64-nvidia-cuda");
  std::string problem;
  const llvm::Target *backEnd = TargetRegistry::lookupTarget(triple, problem);
  if (!backEnd)
    return mlir::emitError(kernels->getLoc(), problem);
  std::unique_ptr<TargetMachine> machine(backEnd->createTargetMachine(
      triple, chip.name, fmt::format("+ptx{}", findPtxVersion(*module, chip)),
      TargetOptions(), std::nullopt));
  module->setTargetTriple(triple);
  module->setDataLayout(machine->createDataLayout());

  optimize(*module, *machine);
  Expected<std::string> ptx =
      emitMachineCode(*module, *machine, CodeGenFileType::AssemblyFile);
  if (!ptx)
    return mlir::emitError(kernels->getLoc(), toString(ptx.takeError()));
  return *ptx;
}

} // namespace attn::nvgpu
