#include "lib/Driver/Dispatch.h"

#include "attn/Runtime.h"
#include "lib/Runtime/CpuFeatures.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/Linker/Linker.h"

using namespace llvm;

static size_t countFeatures(const attn::Target &target) {
  using namespace attn::runtime;
  // No CPU is refused for a lack of AMX, so the table leaves it out.
  return target.has("amx-bf16") + target.has("amx-fp16") +
         count_if(Triple(target.triple).isX86() ? ArrayRef(kX86Features)
                                                : kArmFeatures,
                  [&](const CpuFeature &feature) {
                    return target.has(feature.name);
                  });
}

Expected<std::vector<attn::Target>>
attn::getLevels(StringRef target, StringRef mcpu, StringRef mtriple) {
  std::vector<attn::Target> levels;
  for (StringRef cpu : split(mcpu, ',')) {
    if (cpu.empty() && !mcpu.empty())
      return createStringError("a name is missing from --mcpu=" + mcpu);
    if (Error error = attn::Target::get(target, cpu, mtriple)
                          .moveInto(levels.emplace_back()))
      return error;
  }
  if (levels.size() > 1 && levels.front().gpu)
    return createStringError("a GPU kernel's launcher is for one CPU; the "
                             "default runs on all of them");
  sort(levels, [](const attn::Target &a, const attn::Target &b) {
    return std::pair(countFeatures(a), a.cpu) >
           std::pair(countFeatures(b), b.cpu);
  });
  return levels;
}

static std::string getLevelName(StringRef name, size_t level) {
  return (name + ".level" + Twine(level)).str();
}

/// An entry point's first act is to check the CPU. So the dispatcher tries each
/// in turn, and keeps in `first` how many have refused.
static void addDispatcher(Module &module, StringRef name, size_t levels,
                          GlobalVariable *first) {
  Function *last = module.getFunction(getLevelName(name, levels - 1));
  Function *entry = Function::Create(last->getFunctionType(),
                                     Function::ExternalLinkage, name, module);
  entry->addFnAttr(last->getFnAttribute("target-cpu"));
  entry->addFnAttr("target-features", "");
  entry->setUWTableKind(UWTableKind::Default);
  entry->addParamAttr(0, last->getParamAttribute(0, Attribute::StructRet));
  SmallVector<Value *> arguments(make_pointer_range(entry->args()));

  auto addBlock = [&] {
    return BasicBlock::Create(module.getContext(), "", entry);
  };
  IRBuilder<> b(addBlock());
  BasicBlock *done = addBlock(), *attempt = addBlock();
  LoadInst *start = b.CreateLoad(b.getInt32Ty(), first);
  start->setAtomic(AtomicOrdering::Monotonic);
  SwitchInst *choice = b.CreateSwitch(start, attempt);
  for (size_t level : seq(levels)) {
    Function *callee = module.getFunction(getLevelName(name, level));
    callee->setLinkage(Function::InternalLinkage);
    choice->addCase(b.getInt32(level), attempt);
    b.SetInsertPoint(attempt);
    b.CreateCall(callee, arguments)->setAttributes(callee->getAttributes());
    if (callee == last)
      break;
    Value *code = b.CreateLoad(b.getInt32Ty(), entry->getArg(0));
    BasicBlock *refused = addBlock();
    b.CreateCondBr(b.CreateICmpEQ(code, b.getInt32(ATTN_UNSUPPORTED_DEVICE)),
                   refused, done);
    b.SetInsertPoint(refused);
    b.CreateStore(b.getInt32(level + 1), first)
        ->setAtomic(AtomicOrdering::Monotonic);
    b.CreateBr(attempt = addBlock());
  }
  b.CreateBr(done);
  b.SetInsertPoint(done);
  b.CreateRetVoid();
}

Expected<std::unique_ptr<Module>>
attn::joinLevels(ArrayRef<attn::Target> levels,
                 std::vector<std::unique_ptr<Module>> modules,
                 const StringSet<> &exports) {
  for (auto [level, target, module] : enumerate(levels, modules))
    for (Function &function : *module) {
      if (exports.contains(function.getName()))
        function.setName(getLevelName(function.getName(), level));
      if (function.isDeclaration() || function.hasFnAttribute("target-cpu"))
        continue;
      function.addFnAttr("target-cpu", target.cpu);
      function.addFnAttr("target-features", target.features);
    }

  std::unique_ptr<Module> joined = std::move(modules.front());
  for (std::unique_ptr<Module> &module : drop_begin(modules))
    if (Linker::linkModules(*joined, std::move(module)))
      return createStringError("cannot join the kernels of several CPUs");
  IntegerType *i32 = Type::getInt32Ty(joined->getContext());
  auto *first = new GlobalVariable(*joined, i32, /*isConstant=*/false,
                                   GlobalValue::InternalLinkage,
                                   ConstantInt::get(i32, 0), "first.level");
  SmallVector<StringRef> names(exports.keys());
  sort(names);
  for (StringRef name : names)
    addDispatcher(*joined, name, levels.size(), first);
  return joined;
}
