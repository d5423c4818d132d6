#include "lib/Driver/Parts.h"
#include "lib/Driver/Embedded.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/Bitcode/BitcodeWriter.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/Linker/Linker.h"
#include "llvm/Transforms/IPO/Internalize.h"
#include "llvm/Transforms/IPO/MergeFunctions.h"
#include "llvm/Transforms/Utils/Cloning.h"
#include "llvm/Transforms/Utils/ModuleUtils.h"

using namespace llvm;

static void shareAmongParts(GlobalValue &value) {
  value.setLinkage(GlobalValue::ExternalLinkage);
  value.setVisibility(GlobalValue::HiddenVisibility);
}

void attn::useBaseline(Function &function, const Triple &triple) {
  function.addFnAttr("target-cpu", triple.isX86() ? "x86-64" : "generic");
  function.addFnAttr("target-features", "");
}

static std::unique_ptr<Module> openRuntime(const Triple &triple,
                                           LLVMContext &context) {
  std::unique_ptr<Module> runtime = cantFail(getLazyBitcodeModule(
      {attn::getRuntimeBitcode(triple.getArch()), "runtime"}, context));
  runtime->setTargetTriple(triple);
  return runtime;
}

static bool usesType(Module &module, Type *type) {
  for (Function &function : module)
    for (Instruction &instruction : instructions(function))
      if (instruction.getType()->getScalarType() == type)
        return true;
  return false;
}

StringSet<> attn::declareRuntime(Module &module) {
  LLVMContext &context = module.getContext();
  std::unique_ptr<Module> runtime =
      openRuntime(module.getTargetTriple(), context);
  StringSet<> names;
  for (Function &function : module) {
    Function *known = runtime->getFunction(function.getName());
    if (!function.isDeclaration() || !known || known->isDeclaration())
      continue;
    names.insert(function.getName());
    shareAmongParts(function);
    if (function.getFunctionType() == known->getFunctionType())
      function.setAttributes(known->getAttributes());
  }
  for (GlobalVariable &variable : module.globals())
    if (runtime->getGlobalVariable(variable.getName()))
      shareAmongParts(variable);

  // Instruction selection may call these.
  if (usesType(module, Type::getHalfTy(context)))
    names.insert_range(
        std::array{"__extendhfsf2", "__truncsfhf2", "__truncdfhf2"});
  if (usesType(module, Type::getBFloatTy(context)))
    names.insert_range(std::array{"__truncsfbf2", "__truncdfbf2"});
  return names;
}

std::unique_ptr<Module> attn::loadRuntime(const Triple &triple,
                                          const StringSet<> &functions,
                                          LLVMContext &context) {
  std::unique_ptr<Module> runtime = openRuntime(triple, context);
  auto part = std::make_unique<Module>("runtime", context);
  part->setTargetTriple(triple);
  for (Function &function : *runtime)
    if (functions.contains(function.getName()))
      part->getOrInsertFunction(function.getName(), function.getFunctionType());
  Linker::linkModules(*part, std::move(runtime), Linker::LinkOnlyNeeded);

  internalizeModule(*part, [&](const GlobalValue &value) {
    return functions.contains(value.getName());
  });
  for (Function &function : *part) {
    if (function.isDeclaration())
      continue;
    function.setUWTableKind(UWTableKind::Default);
    useBaseline(function, triple);
    if (!function.hasLocalLinkage())
      shareAmongParts(function);
    // Whoever optimises our LLVM IR again would see no call of a conversion.
    if (function.getName().starts_with("__"))
      appendToCompilerUsed(*part, &function);
  }
  return part;
}

/// `task`, and the functions that it calls, directly or not.
static SetVector<Function *> findCalled(Function &task) {
  SetVector<Function *> functions;
  functions.insert(&task);
  for (size_t next = 0; next < functions.size(); ++next)
    for (Instruction &instruction : instructions(*functions[next]))
      if (auto *call = dyn_cast<CallInst>(&instruction))
        if (Function *callee = call->getCalledFunction())
          functions.insert(callee);
  return functions;
}

std::vector<std::string> attn::extractTasks(Module &module,
                                            const StringSet<> &exports) {
  internalizeModule(module, [&](const GlobalValue &value) {
    return exports.contains(value.getName()) || value.hasHiddenVisibility();
  });
  // Layers that differ only in their memrefs' types are equal by now.
  for (Function &function : module)
    if (function.hasLocalLinkage())
      function.setUnnamedAddr(GlobalValue::UnnamedAddr::Global);
  MergeFunctionsPass::runOnModule(module);
  for (GlobalVariable &variable : module.globals())
    if (!variable.use_empty() &&
        (!variable.isConstant() ||
         module.getDataLayout().getTypeAllocSize(variable.getValueType()) >=
             kLeastWeightBytes))
      shareAmongParts(variable);

  std::vector<std::string> parts;
  for (Function &task : module) {
    if (task.isDeclaration() || !task.hasAddressTaken())
      continue;
    SetVector<Function *> functions = findCalled(task);
    // Left to the inliner, a body would be optimised before and again after.
    for (Function *callee : drop_begin(functions))
      if (callee->hasLocalLinkage() && callee->hasOneUse())
        callee->addFnAttr(Attribute::AlwaysInline);
    shareAmongParts(task);
    ValueToValueMapTy copies;
    parts.push_back(
        writePart(*CloneModule(module, copies, [&](const GlobalValue *value) {
          return isa<Function>(value) ? is_contained(functions, value)
                                      : value->hasLocalLinkage();
        })));
    task.deleteBody();
  }
  // Or the optimiser would start on what only the tasks called.
  for (Function &function : make_early_inc_range(module))
    if (function.hasLocalLinkage() && function.use_empty())
      function.eraseFromParent();
  return parts;
}

std::string attn::writePart(const Module &part) {
  std::string bitcode;
  raw_string_ostream stream(bitcode);
  // The order decides ties, and a kernel is the same in every form of output.
  WriteBitcodeToFile(part, stream, /*ShouldPreserveUseListOrder=*/true);
  return bitcode;
}

std::unique_ptr<Module> attn::readPart(StringRef bitcode,
                                       LLVMContext &context) {
  return cantFail(parseBitcodeFile({bitcode, "attn"}, context));
}

Error attn::joinParts(Module &module, ArrayRef<std::string> parts,
                      const StringSet<> &exports) {
  Linker linker(module);
  for (StringRef part : parts)
    if (linker.linkInModule(readPart(part, module.getContext())))
      return createStringError("cannot join the parts of the kernel");
  internalizeModule(module, [&](const GlobalValue &value) {
    return exports.contains(value.getName());
  });
  return Error::success();
}
