#include "lib/Driver/Jit.h"

#include "lib/Emit/WeightStore.h"
#include "lib/Target/Target.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/ExecutionEngine/Orc/MapperJITLinkMemoryManager.h"
#include "llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h"
#include "llvm/IR/IRBuilder.h"

#include <dlfcn.h>
#include <fmt/format.h>

using namespace llvm;
using namespace attn;

using PackedEntry = void(attn_status *, const attn_context *,
                         const attn_tensor *inputs, const attn_tensor *outputs);

static constexpr StringLiteral kPackedRun = "packed.run";
static constexpr StringLiteral kPackedShapes = "packed.shapes";
static constexpr StringLiteral kPackedStatus = "packed.status";
static constexpr StringLiteral kPackedLoad = "packed.load";
static constexpr StringLiteral kPackedUnload = "packed.unload";

static void addPackedEntry(Function &entry, StringRef name, bool takesContext,
                           const Signature &signature) {
  IRBuilder<> b(entry.getContext());
  Function *packed = Function::Create(
      FunctionType::get(b.getVoidTy(), SmallVector<Type *>(4, b.getPtrTy()),
                        /*isVarArg=*/false),
      Function::ExternalLinkage, name, entry.getParent());
  b.SetInsertPoint(BasicBlock::Create(entry.getContext(), "", packed));

  SmallVector<Value *> arguments = {packed->getArg(0)};
  if (takesContext)
    arguments.push_back(packed->getArg(1));
  auto unpack = [&](Value *array, size_t count) {
    for (size_t index = 0; index < count; ++index)
      arguments.push_back(
          b.CreatePtrAdd(array, b.getInt64(index * sizeof(attn_tensor))));
  };
  unpack(packed->getArg(2), signature.inputs.size());
  unpack(packed->getArg(3), signature.outputs.size());
  b.CreateCall(&entry, arguments)->setAttributes(entry.getAttributes());
  b.CreateRetVoid();
}

StringSet<> attn::addPackedEntries(Module &module, const Signature &signature) {
  addPackedEntry(*module.getFunction(signature.symbol), kPackedRun,
                 /*takesContext=*/true, signature);
  addPackedEntry(*module.getFunction(signature.symbol + "_shapes"),
                 kPackedShapes, /*takesContext=*/false, signature);
  addPackedEntry(*module.getFunction(signature.symbol + "_status"),
                 kPackedStatus, /*takesContext=*/true, {});
  if (signature.weightFile.empty())
    return {kPackedRun, kPackedShapes, kPackedStatus};

  // The path takes the context's place.
  addPackedEntry(
      *module.getFunction(signature.symbol + kLoadWeightsSuffix.str()),
      kPackedLoad, /*takesContext=*/true, {});
  IRBuilder<> b(module.getContext());
  FunctionCallee unload =
      module.getOrInsertFunction("attn_rt_unload_weights", b.getVoidTy());
  b.SetInsertPoint(BasicBlock::Create(
      b.getContext(), "",
      Function::Create(unload.getFunctionType(), Function::ExternalLinkage,
                       kPackedUnload, module)));
  b.CreateCall(unload);
  b.CreateRetVoid();
  return {kPackedRun, kPackedShapes, kPackedStatus, kPackedLoad, kPackedUnload};
}

/// Gives a JIT that unmaps the weights when it goes.
static Expected<std::shared_ptr<orc::LLJIT>>
mapWeights(std::unique_ptr<orc::LLJIT> jit, const std::string &path) {
  attn_status status = {};
  using Load = void(attn_status *, const char *, const void *, const void *);
  cantFail(jit->lookup(kPackedLoad))
      .toPtr<Load *>()(&status, path.c_str(), nullptr, nullptr);
  if (status.code != ATTN_OK)
    return createStringError(Twine(status.message));
  auto *unload = cantFail(jit->lookup(kPackedUnload)).toPtr<void (*)()>();
  return std::shared_ptr<orc::LLJIT>(jit.release(), [=](orc::LLJIT *done) {
    unload();
    delete done;
  });
}

/// The objects reach each other by offsets of 32 bits, so they share one range
/// of addresses. Mapped one by one, they may fall into gaps that lie far apart.
static Expected<std::unique_ptr<orc::LLJIT>>
createJit(ArrayRef<std::string> objects) {
  // For zeroed data, stubs and the rest of each segment's last page.
  constexpr size_t kSlack = 1 << 20;
  size_t bytes = 0;
  for (const std::string &object : objects)
    bytes += alignTo(object.size(), kSlack) + kSlack;
  auto memory = orc::MapperJITLinkMemoryManager::CreateWithMapper<
      orc::InProcessMemoryMapper>(bytes);
  if (!memory)
    return memory.takeError();
  auto process = orc::SelfExecutorProcessControl::Create(
      nullptr, std::make_unique<orc::InPlaceTaskDispatcher>(),
      std::move(*memory));
  if (!process)
    return process.takeError();
  return orc::LLJITBuilder()
      .setExecutorProcessControl(std::move(*process))
      .create();
}

Expected<Kernel> attn::loadKernel(ArrayRef<std::string> objects,
                                  Signature signature, bool needsOpenMP,
                                  const std::string &weights) {
  // OpenMP's idle threads spin until the process ends. LLVM's own loader would
  // unload their code before that. The name finds the copy that the process has
  // already, such as PyTorch's, and otherwise the wheel's or the system's.
  if (needsOpenMP &&
      !dlopen("libgomp.so.1", RTLD_LAZY | RTLD_GLOBAL | RTLD_NODELETE))
    return createStringError(Twine("cannot load the OpenMP runtime: ") +
                             dlerror());
  // An object from the cache comes without a compile, which would do this.
  initializeTargets();
  Expected<std::unique_ptr<orc::LLJIT>> jit = createJit(objects);
  if (!jit)
    return jit.takeError();
  for (StringRef object : objects)
    if (Error error =
            (*jit)->addObjectFile(MemoryBuffer::getMemBufferCopy(object)))
      return error;
  // This links the object that has all the entry points.
  if (Error error = (*jit)->lookup(kPackedRun).takeError())
    return error;
  if (weights.empty())
    return Kernel(std::move(signature), std::move(*jit));
  auto mapped = mapWeights(std::move(*jit), weights);
  if (!mapped)
    return mapped.takeError();
  return Kernel(std::move(signature), std::move(*mapped));
}

Kernel::Kernel(Signature signature, std::shared_ptr<orc::LLJIT> linked)
    : entry(std::move(signature)), jit(std::move(linked)),
      packedRun(cantFail(jit->lookup(kPackedRun)).toPtr<void *>()),
      packedShapes(cantFail(jit->lookup(kPackedShapes)).toPtr<void *>()),
      packedStatus(cantFail(jit->lookup(kPackedStatus)).toPtr<void *>()) {}

static attn_status callPacked(void *function, const Signature &signature,
                              const attn_context *context,
                              ArrayRef<attn_tensor> inputs,
                              ArrayRef<attn_tensor> outputs) {
  attn_status status = {};
  if (inputs.size() == signature.inputs.size() &&
      outputs.size() == signature.outputs.size()) {
    reinterpret_cast<PackedEntry *>(function)(&status, context, inputs.data(),
                                              outputs.data());
    return status;
  }
  status.code = ATTN_INVALID_ARGUMENT;
  fmt::format_to_n(status.message, sizeof(status.message) - 1,
                   "@{} has {} inputs and {} outputs, not {} and {}",
                   signature.name, signature.inputs.size(),
                   signature.outputs.size(), inputs.size(), outputs.size());
  return status;
}

attn_status Kernel::callShapes(ArrayRef<attn_tensor> inputs,
                               MutableArrayRef<attn_tensor> outputs) const {
  return callPacked(packedShapes, entry, nullptr, inputs, outputs);
}

attn_status Kernel::call(const attn_context *context,
                         ArrayRef<attn_tensor> inputs,
                         ArrayRef<attn_tensor> outputs) const {
  return callPacked(packedRun, entry, context, inputs, outputs);
}

attn_status Kernel::callStatus(const attn_context *context) const {
  return callPacked(packedStatus, {}, context, {}, {});
}
