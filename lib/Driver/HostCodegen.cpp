#include "lib/Driver/HostCodegen.h"
#include "lib/Driver/Parts.h"
#include "lib/Emit/WeightStore.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/AsmState.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/Analysis/CFG.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/ThreadPool.h"
#include "llvm/Transforms/Utils/Local.h"

#include <fmt/format.h>
#include <mutex>

using namespace llvm;
using namespace attn;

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

/// LLVM writes an array of bytes at once, and any other number by number.
static void storeWeightsAsBytes(mlir::LLVM::GlobalOp global) {
  mlir::Attribute value = global.getValueOrNull();
  ArrayRef<char> data = value ? getStoredBytes(value) : ArrayRef<char>();
  if (data.size() < kLeastWeightBytes)
    return;

  mlir::Type byte = mlir::IntegerType::get(global.getContext(), 8);
  global.setGlobalType(mlir::LLVM::LLVMArrayType::get(byte, data.size()));
  global.setValueAttr(mlir::DenseResourceElementsAttr::get(
      mlir::RankedTensorType::get(std::ssize(data), byte), global.getName(),
      mlir::UnmanagedAsmResourceBlob::allocateInferAlign(data)));
  global.setAlignment(global.getAlignment().value_or(alignof(max_align_t)));
}

std::unique_ptr<Module> attn::translateHostCode(mlir::ModuleOp module,
                                                LLVMContext &context) {
  for_each(module.getOps<mlir::LLVM::GlobalOp>(), storeWeightsAsBytes);
  return mlir::translateModuleToLLVMIR(module, context, "attn");
}

void attn::compileForBaseline(Module &module, const attn::Target &target,
                              const StringSet<> &functions) {
  for (StringRef name : functions.keys())
    useBaseline(*module.getFunction(name), Triple(target.triple));
}

/// The function that starts a whole model's tasks is long, but has no loop. To
/// optimise it would take as long as for all of them, and gain microseconds.
static void leaveLongLaunchersPlain(Module &module) {
  constexpr unsigned kMostInstructions = 4000;
  for (Function &function : module) {
    if (function.getInstructionCount() <= kMostInstructions)
      continue;
    SmallVector<std::pair<const BasicBlock *, const BasicBlock *>> backEdges;
    FindFunctionBackedges(function, backEdges);
    if (!backEdges.empty())
      continue;
    for (BasicBlock &block : function)
      SimplifyInstructionsInBlock(&block);
    function.addFnAttr(Attribute::OptimizeNone);
    function.addFnAttr(Attribute::NoInline);
  }
}

using Finish = function_ref<Expected<std::string>(Module &, TargetMachine &)>;

/// Optimises `module` and the parts that are cut from it side by side. Returns
/// what `finish` makes of each, that of `module` first.
static Expected<std::vector<std::string>>
compileParts(Module &module, const attn::Target &target,
             const StringSet<> &exports, Finish finish) {
  Expected<std::unique_ptr<TargetMachine>> machine = createHostMachine(target);
  if (!machine)
    return machine.takeError();
  module.setTargetTriple((*machine)->getTargetTriple());
  module.setDataLayout((*machine)->createDataLayout());
  for (Function &function : module)
    if (!function.isDeclaration())
      function.setUWTableKind(UWTableKind::Default);
  StringSet<> runtimeCalls = declareRuntime(module);
  std::vector<std::string> tasks = extractTasks(module, exports);
  leaveLongLaunchersPlain(module);
  bool discardsNames = module.getContext().shouldDiscardValueNames();

  std::vector<std::string> results(tasks.size() + 2);
  Error errors = Error::success();
  std::mutex errorsMutex;
  auto complete = [&](Module &part, bool isOptimized, std::string &result) {
    std::unique_ptr<TargetMachine> own = cantFail(createHostMachine(target));
    if (!isOptimized)
      optimize(part, *own);
    Error error = finish(part, *own).moveInto(result);
    std::scoped_lock lock(errorsMutex);
    errors = joinErrors(std::move(errors), std::move(error));
  };

  // LLVM's shared pool would leave threads behind, which a fork then lacks.
  StdThreadPool pool;
  pool.async([&] { complete(module, /*isOptimized=*/false, results.front()); });
  SmallVector<size_t> largestFirst = to_vector(seq(tasks.size()));
  sort(largestFirst,
       [&](size_t a, size_t b) { return tasks[a].size() > tasks[b].size(); });
  for (size_t index : largestFirst)
    pool.async([&, index] {
      LLVMContext context;
      context.setDiscardValueNames(discardsNames);
      complete(*readPart(tasks[index], context), /*isOptimized=*/false,
               results[1 + index]);
    });
  pool.async([&] {
    LLVMContext context;
    complete(*loadRuntime(Triple(target.triple), runtimeCalls, context),
             /*isOptimized=*/true, results.back());
  });
  pool.wait();
  if (errors)
    return errors;
  return results;
}

Error attn::linkAndOptimize(Module &module, const attn::Target &target,
                            const StringSet<> &exports) {
  Expected<std::vector<std::string>> parts =
      compileParts(module, target, exports,
                   [&](Module &part, TargetMachine &) -> Expected<std::string> {
                     return &part == &module ? "" : writePart(part);
                   });
  if (!parts)
    return parts.takeError();
  return joinParts(module, ArrayRef(*parts).drop_front(), exports);
}

Expected<std::vector<std::string>>
attn::compileToObjects(Module &module, const attn::Target &target,
                       const StringSet<> &exports) {
  return compileParts(
      module, target, exports, [](Module &part, TargetMachine &machine) {
        return emitMachineCode(part, machine, CodeGenFileType::ObjectFile);
      });
}
