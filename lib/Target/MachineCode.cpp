#include "lib/Target/MachineCode.h"

#include "llvm/Analysis/TargetLibraryInfo.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Passes/StandardInstrumentations.h"

using namespace llvm;

/// A caller's boolean is true if its byte is not 0. LLVM would read one bit.
static void loadBooleansAsBytes(Function &function) {
  for (Instruction &instruction :
       make_early_inc_range(instructions(function))) {
    auto *load = dyn_cast<LoadInst>(&instruction);
    if (!load || !load->getType()->isIntegerTy(1))
      continue;
    IRBuilder<> b(load);
    load->replaceAllUsesWith(b.CreateIsNotNull(
        b.CreateLoad(b.getInt8Ty(), load->getPointerOperand())));
    load->eraseFromParent();
  }
}

/// And LLVM would leave the other seven bits to chance.
static void storeBooleansAsBytes(Function &function) {
  for (Instruction &instruction : instructions(function))
    if (auto *store = dyn_cast<StoreInst>(&instruction);
        store && store->getValueOperand()->getType()->isIntegerTy(1)) {
      IRBuilder<> b(store);
      store->setOperand(0,
                        b.CreateZExt(store->getValueOperand(), b.getInt8Ty()));
    }
}

void attn::optimize(Module &module, TargetMachine &machine) {
  for (Function &function : module) {
    loadBooleansAsBytes(function);
    storeBooleansAsBytes(function);
  }
  // The emitters have chosen what to unroll and what to keep in vectors. The
  // loop vectoriser is for the ops that did not fuse.
  PipelineTuningOptions tuning;
  tuning.LoopUnrolling = false;
  tuning.LoopInterleaving = false;
  tuning.SLPVectorization = false;
  tuning.LoopVectorization = true;

  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager callGraph;
  ModuleAnalysisManager modules;
  // A call to memcpy costs more than the row that one of our loops copies.
  TargetLibraryInfoImpl library(machine.getTargetTriple());
  library.setUnavailable(LibFunc_memcpy);
  functions.registerPass([&] { return TargetLibraryAnalysis(library); });
  PassInstrumentationCallbacks callbacks;
  OptNoneInstrumentation skipUnoptimized(/*DebugLogging=*/false);
  skipUnoptimized.registerCallbacks(callbacks);
  PassBuilder builder(&machine, tuning, std::nullopt, &callbacks);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  builder.buildPerModuleDefaultPipeline(OptimizationLevel::O2)
      .run(module, modules);
}

Expected<std::string> attn::emitMachineCode(Module &module,
                                            TargetMachine &machine,
                                            CodeGenFileType type) {
  SmallString<0> bytes;
  raw_svector_ostream stream(bytes);
  legacy::PassManager passes;
  if (machine.addPassesToEmitFile(passes, stream, nullptr, type))
    return createStringError("LLVM cannot emit code for this machine");
  passes.run(module);
  return std::string(bytes);
}
