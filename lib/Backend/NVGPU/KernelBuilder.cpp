#include "lib/Backend/NVGPU/KernelBuilder.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/Utils/GPUUtils.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace attn::nvgpu {

gpu::GPUModuleOp createKernelModule(ModuleOp module) {
  Builder b(module.getLoc(), module.getContext());
  module->setAttr(gpu::GPUDialect::getContainerModuleAttrName(),
                  b.getUnitAttr());
  auto kernels = gpu::GPUModuleOp::create(b, "attn.kernels");
  SymbolTable(module).insert(kernels);
  b.setInsertionPointToStart(kernels.getBody());
  constexpr int swizzleAlignment =
      SwizzledLayout::period * SwizzledLayout::panelBytes;
  LLVM::GlobalOp::create(b, LLVM::LLVMArrayType::get(b.getI8Type(), 0),
                         /*isConstant=*/false, LLVM::Linkage::External,
                         sharedMemoryName, /*value=*/Attribute(),
                         swizzleAlignment,
                         static_cast<unsigned>(NVVM::NVVMMemorySpace::Shared));
  return kernels;
}

KernelBuilder::KernelBuilder(scf::ForallOp loop, SymbolTable &kernels)
    : b(loop.getLoc(), loop),
      tasks(b, getValueOrCreateConstantIndexOp(
                   b, b.getLoc(), loop.getMixedUpperBound().front())),
      loop(loop), kernels(kernels) {}

void KernelBuilder::beginLaunch(Expr blocks, int threads, int sharedBytes) {
  Value one = indexConstant(b, 1);
  Value blockSize = indexConstant(b, threads);
  launch = gpu::LaunchOp::create(b, blocks, one, one, blockSize, one, one,
                                 i32Constant(b, sharedBytes));
  b.setInsertionPointToStart(&launch.getBody().front());
  b.setInsertionPoint(gpu::TerminatorOp::create(b));
}

void KernelBuilder::emitTask(Expr task, const Carried &variables,
                             function_ref<void(PartialOp)> lower) {
  IRMapping mapping;
  mapping.map(loop.getInductionVar(0), task.toIndex().value());
  emitBlock(*loop.getBody(), mapping, variables, lower);
}

static bool holdsPartial(Operation &op) {
  return op.walk([](PartialOp) { return WalkResult::interrupt(); })
      .wasInterrupted();
}

void KernelBuilder::emitBlock(Block &block, IRMapping &mapping,
                              const Carried &variables,
                              function_ref<void(PartialOp)> lower) {
  for (Operation &op : block.without_terminator()) {
    if (!holdsPartial(op)) {
      b.clone(op, mapping);
    } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
      ifThen(
          {b, mapping.lookupOrDefault(branch.getCondition())}, variables,
          [&] { emitBlock(*branch.thenBlock(), mapping, variables, lower); });
    } else {
      Operation *copy = b.clone(op, mapping);
      lower(cast<PartialOp>(copy));
      copy->erase();
    }
  }
}

static bool isIntegerArithmetic(Operation *op) {
  // A widening cast stays, to tell LLVM that the upper bits are zero.
  return isa<arith::ConstantOp, arith::AddIOp, arith::SubIOp, arith::MulIOp,
             arith::DivUIOp, arith::MinSIOp, arith::MaxSIOp, arith::IndexCastOp,
             memref::DimOp, memref::ExtractStridedMetadataOp,
             memref::ExtractAlignedPointerAsIndexOp>(op);
}

/// Leaves to the host what is the same for the whole launch. As a parameter it
/// costs the kernel neither an instruction nor a register.
static void hoistToHost(gpu::LaunchOp launch) {
  Builder b(launch.getLoc(), launch);
  launch.walk([&](Operation *op) {
    if (!isIntegerArithmetic(op) ||
        !areValuesDefinedAbove(op->getOperands(), launch.getBody()))
      return;
    // The host also gets here when there are no tasks, and sizes are zero.
    if (auto division = dyn_cast<arith::DivUIOp>(op)) {
      Expr divisor(b, division.getRhs());
      division.getRhsMutable().assign(select(equal(divisor, 0), 1, divisor));
    }
    op->moveBefore(launch);
  });
  IRRewriter rewriter(b);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance,
                                launch->getParentOfType<func::FuncOp>());
}

/// PTX takes fewer characters in a name than MLIR does.
static std::string kernelPrefix(func::FuncOp function) {
  std::string prefix = "attn_";
  for (char c : function.getName())
    prefix += llvm::isAlnum(c) ? c : '_';
  return prefix;
}

void KernelBuilder::outline(StringRef kind, bool usesTensorCores) {
  std::string name =
      kernelPrefix(launch->getParentOfType<func::FuncOp>()) + "_" + kind.str();
  if (loop)
    loop.erase();
  hoistToHost(launch);
  (void)sinkOperationsIntoLaunchOp(launch, [](Operation *op) {
    return op->hasTrait<OpTrait::ConstantLike>();
  });
  SmallVector<Value> operands;
  gpu::GPUFuncOp kernel = outlineKernelFunc(launch, name, operands);
  kernels.insert(kernel);

  // Without this, ptxas ignores setmaxnreg, and spills to fit more blocks.
  if (usesTensorCores)
    kernel->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                    b.getI32IntegerAttr(residents));
  for (auto [i, operand] : llvm::enumerate(operands))
    if (isa<LLVM::LLVMPointerType>(operand.getType()))
      kernel.setArgAttr(i, LLVM::LLVMDialect::getAlignAttrName(),
                        b.getI64IntegerAttr(tensorMapAlignment));

  b.setInsertionPoint(launch);
  gpu::LaunchFuncOp::create(b, kernel, launch.getGridSizeOperandValues(),
                            launch.getBlockSizeOperandValues(),
                            launch.getDynamicSharedMemorySize(), operands);
  launch.erase();
}

} // namespace attn::nvgpu
