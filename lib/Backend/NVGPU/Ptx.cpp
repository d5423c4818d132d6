#include "lib/Backend/NVGPU/Ptx.h"

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Target/MachineCode.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"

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
      triple, chip.name, fmt::format("+ptx{}", chip.ptxVersion),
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

Expected<std::string> assemble(StringRef ptx, const Chip &chip) {
  ErrorOr<std::string> ptxas = sys::findProgramByName("ptxas");
  if (!ptxas)
    return createStringError("a cubin needs the CUDA Toolkit's ptxas on the "
                             "PATH; --emit=ptx, obj and so do not");

  SmallString<128> source, cubin;
  if (auto error = sys::fs::createTemporaryFile("attn", "ptx", source))
    return createFileError(source, error);
  FileRemover removeSource(source);
  if (auto error = sys::fs::createTemporaryFile("attn", "cubin", cubin))
    return createFileError(cubin, error);
  FileRemover removeCubin(cubin);
  if (Error error = writeToOutput(source, [&](raw_ostream &stream) {
        stream << ptx;
        return Error::success();
      }))
    return error;

  if (sys::ExecuteAndWait(
          *ptxas, {*ptxas, "-arch", chip.name, source, "-o", cubin}) != 0)
    return createStringError(*ptxas + " could not assemble for " + chip.name);
  ErrorOr<std::unique_ptr<MemoryBuffer>> bytes = MemoryBuffer::getFile(cubin);
  if (!bytes)
    return createFileError(cubin, bytes.getError());
  return (*bytes)->getBuffer().str();
}

} // namespace attn::nvgpu
