#include "lib/Driver/HostCodegen.h"
#include "lib/Driver/Embedded.h"

#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Transforms/IPO/Internalize.h"
#include "llvm/Transforms/Utils/ModuleUtils.h"

#include <fmt/format.h>

using namespace llvm;

Expected<std::unique_ptr<TargetMachine>>
attn::createHostMachine(const attn::Target &target) {
  Triple triple(target.triple);
  if (!triple.isOSBinFormatELF() || triple.isX32() ||
      triple.getEnvironment() == Triple::GNUILP32)
    return createStringError(
        fmt::format("unsupported triple '{}'; use x86_64-linux-gnu or "
                    "aarch64-linux-gnu",
                    target.triple));
  initializeTargets();
  std::string problem;
  const llvm::Target *backEnd = TargetRegistry::lookupTarget(triple, problem);
  if (!backEnd)
    return createStringError(problem);
  return std::unique_ptr<TargetMachine>(backEnd->createTargetMachine(
      triple, target.cpu, target.features, TargetOptions(), Reloc::PIC_));
}

static bool usesType(Module &module, Type *type) {
  for (Function &function : module)
    for (Instruction &instruction : instructions(function))
      if (instruction.getType()->getScalarType() == type)
        return true;
  return false;
}

/// Instruction selection may call these, long after unused code is dropped.
static void requestConversions(Module &module, Module &runtime) {
  LLVMContext &context = module.getContext();
  SmallVector<StringRef> names;
  if (usesType(module, Type::getHalfTy(context)))
    names.append({"__extendhfsf2", "__truncsfhf2", "__truncdfhf2"});
  if (usesType(module, Type::getBFloatTy(context)))
    names.append({"__truncsfbf2", "__truncdfbf2"});
  for (StringRef name : names)
    appendToCompilerUsed(
        module, Function::Create(runtime.getFunction(name)->getFunctionType(),
                                 Function::ExternalLinkage, name, module));
}

static Error linkRuntime(Module &module) {
  Expected<std::unique_ptr<Module>> runtime =
      parseBitcodeFile(MemoryBufferRef(attn::getRuntimeBitcode(
                                           module.getTargetTriple().getArch()),
                                       "runtime"),
                       module.getContext());
  if (!runtime)
    return runtime.takeError();
  (*runtime)->setTargetTriple(module.getTargetTriple());
  requestConversions(module, **runtime);
  if (Linker::linkModules(module, std::move(*runtime), Linker::LinkOnlyNeeded))
    return createStringError("cannot link the runtime");
  return Error::success();
}

/// The entry points check that the CPU has what the kernels use, so they, like
/// the runtime, use nothing beyond the architecture's baseline.
static void setFunctionAttributes(Module &module, const StringSet<> &entries,
                                  const StringSet<> &exports) {
  for (Function &function : module) {
    if (function.isDeclaration())
      continue;
    function.setUWTableKind(UWTableKind::Default);
    bool isRuntime = function.hasFnAttribute("target-cpu");
    if (!isRuntime && !entries.contains(function.getName()) &&
        !exports.contains(function.getName()))
      continue;
    function.addFnAttr("target-cpu",
                       module.getTargetTriple().isX86() ? "x86-64" : "generic");
    function.addFnAttr("target-features", "");
  }
}

Error attn::linkAndOptimize(Module &module, TargetMachine &machine,
                            const StringSet<> &entries,
                            const StringSet<> &exports) {
  module.setTargetTriple(machine.getTargetTriple());
  module.setDataLayout(machine.createDataLayout());
  if (Error error = linkRuntime(module))
    return error;
  setFunctionAttributes(module, entries, exports);
  internalizeModule(module, [&](const GlobalValue &value) {
    return exports.contains(value.getName());
  });
  optimize(module, machine);
  return Error::success();
}
