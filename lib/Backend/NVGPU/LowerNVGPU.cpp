// Turns each parallel loop into a kernel and its launch. A task that holds an
// attn.partial or an attn.chunks takes a block; any other takes a thread.

#include "attn/Passes.h"
#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/PrepareScore.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Product/Product.h"
#include "lib/Backend/NVGPU/Recurrence/Chunks.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Host/Failures.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/GPU/Utils/GPUUtils.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace attn::nvgpu;

namespace attn {
#define GEN_PASS_DEF_LOWERNVGPUPASS
#include "attn/Passes.h.inc"

namespace {

constexpr int threadsForElements = 256;

bool holdsPartial(Operation &op) {
  return op.walk([](PartialOp) { return WalkResult::interrupt(); })
      .wasInterrupted();
}

/// Copies the body of one parallel loop into a kernel.
class TaskBody {
public:
  TaskBody(Builder &b, scf::ForallOp loop) : b(b), loop(loop) {}

  /// Emits one task. `lower` is called in place of its attn.partial, and may
  /// assign to `variables`.
  void emit(Expr task, const Carried &variables = {},
            function_ref<void(PartialOp)> lower = nullptr) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(0), task.toIndex().value());
    emitBlock(*loop.getBody(), mapping, variables, lower);
  }

private:
  void emitBlock(Block &block, IRMapping &mapping, const Carried &variables,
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

  Builder &b;
  scf::ForallOp loop;
};

LogicalResult checkPartial(PartialOp op, scf::ForallOp loop, const Chip &chip) {
  for (Operation *at = op->getParentOp(); at != loop; at = at->getParentOp())
    if (auto branch = dyn_cast<scf::IfOp>(at); !branch || branch.elseBlock())
      return op.emitOpError("may only stand in an scf.if without else");
  for (Value operand :
       {op.getQuery(), op.getKey(), op.getValue(), op.getOutput()})
    if (!cast<MemRefType>(operand.getType()).isLastDimUnitStride() ||
        loop.getRegion().isAncestor(operand.getParentRegion()))
      return op.emitOpError(
          "needs the operands that attn-align-operands gives");
  TileShape shape(op);
  if (const char *reason = whyNotWgmma(shape.problem);
      reason && chip.hasWgmma && !op.getHeads())
    emitRemark(op.getLoc()) << "uses mma.sync rather than wgmma: " << reason;
  std::string obstacle = shape.whyNotOn(chip);
  if (!obstacle.empty())
    return emitError(op.getLoc())
           << "the schedule " << op.getSchedule() << " cannot run on "
           << chip.name << ": " << obstacle;
  return success();
}

bool isIntegerArithmetic(Operation *op) {
  // A widening cast stays, to tell LLVM that the upper bits are zero.
  return isa<arith::ConstantOp, arith::AddIOp, arith::SubIOp, arith::MulIOp,
             arith::DivUIOp, arith::MinSIOp, arith::MaxSIOp, arith::IndexCastOp,
             memref::DimOp, memref::ExtractStridedMetadataOp,
             memref::ExtractAlignedPointerAsIndexOp>(op);
}

/// Leaves to the host what is the same for the whole launch. As a parameter it
/// costs the kernel neither an instruction nor a register.
void hoistToHost(gpu::LaunchOp launch) {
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

class KernelBuilder {
public:
  explicit KernelBuilder(scf::ForallOp loop)
      : b(loop.getLoc(), loop), loop(loop), body(b, loop),
        tasks(b, getValueOrCreateConstantIndexOp(
                     b, b.getLoc(), loop.getMixedUpperBound().front())) {}

  void emitElementwise();
  void emitBlocks(int threads, int sharedBytes);
  void emitAttention(PartialOp op, const Chip &chip);
  void emitRetention(const BlockNeeds &needs);
  /// Moves the kernel into `kernels`, and erases the loop.
  void outline(SymbolTable &kernels, StringRef kind);

private:
  void beginLaunch(Expr blocks, int threads, int sharedBytes);
  Expr block() { return {b, launch.getBlockIds().x}; }
  void emitHopper(PartialOp op, const TileShape &shape, const Chip &chip,
                  int sharedBytes);

  Builder b;
  scf::ForallOp loop;
  TaskBody body;
  Expr tasks;
  gpu::LaunchOp launch;
  bool usesTensorCores = false;
};

void KernelBuilder::beginLaunch(Expr blocks, int threads, int sharedBytes) {
  Value one = indexConstant(b, 1);
  Value blockSize = indexConstant(b, threads);
  launch = gpu::LaunchOp::create(b, blocks, one, one, blockSize, one, one,
                                 i32Constant(b, sharedBytes));
  b.setInsertionPointToStart(&launch.getBody().front());
  b.setInsertionPoint(gpu::TerminatorOp::create(b));
}

void KernelBuilder::emitBlocks(int threads, int sharedBytes) {
  usesTensorCores = true;
  beginLaunch(tasks, threads, sharedBytes);
  body.emit(block());
}

void KernelBuilder::emitElementwise() {
  beginLaunch(ceilDiv(tasks, threadsForElements), threadsForElements, 0);
  Expr task = block() * threadsForElements + threadIndex(b).toIndex();
  ifThen(task < tasks, {}, [&] { body.emit(task); });
}

void KernelBuilder::emitAttention(PartialOp op, const Chip &chip) {
  usesTensorCores = true;
  prepareScore(op);
  TileShape shape(op);
  int sharedBytes = StagingPlan(op, chip).sharedBytes;
  if (shape.wgmma) {
    emitHopper(op, shape, chip, sharedBytes);
    return;
  }
  beginLaunch(tasks, shape.threads(), sharedBytes);
  body.emit(block(), {},
            [&](PartialOp copy) { emitMmaKeyLoop(b, copy, chip); });
}

void KernelBuilder::emitRetention(const BlockNeeds &needs) {
  beginLaunch(tasks, needs.threads, needs.sharedBytes);
  body.emit(block());
  ChunksOp op = *launch.getBody().getOps<ChunksOp>().begin();
  emitChunks(b, op);
  op.erase();
}

void KernelBuilder::emitHopper(PartialOp op, const TileShape &shape,
                               const Chip &chip, int sharedBytes) {
  TensorMaps maps = emitTensorMaps(b, op);
  TaskQueue queue(tasks, shape.wgmma.getPersistent(),
                  /*areEven=*/op.getMask().empty());
  beginLaunch(queue.getBlocks(), shape.threads(), sharedBytes);
  emitWgmmaKernel(b, op, chip, maps, queue,
                  std::bind_front(&TaskBody::emit, &body));
  b.setInsertionPointAfter(launch);
  queue.release();
}

/// PTX takes fewer characters in a name than MLIR does.
std::string kernelPrefix(func::FuncOp function) {
  std::string prefix = "attn_";
  for (char c : function.getName())
    prefix += llvm::isAlnum(c) ? c : '_';
  return prefix;
}

void KernelBuilder::outline(SymbolTable &kernels, StringRef kind) {
  std::string name =
      kernelPrefix(loop->getParentOfType<func::FuncOp>()) + "_" + kind.str();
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
                    b.getI32IntegerAttr(1));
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

gpu::GPUModuleOp createKernelModule(ModuleOp module, SymbolTable &symbols) {
  Builder b(module.getLoc(), module.getContext());
  module->setAttr(gpu::GPUDialect::getContainerModuleAttrName(),
                  b.getUnitAttr());
  auto kernels = gpu::GPUModuleOp::create(b, "attn.kernels");
  symbols.insert(kernels);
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

LogicalResult lowerLoop(scf::ForallOp loop, const Chip &chip,
                        SymbolTable &kernels) {
  SmallVector<PartialOp> partials;
  loop.walk([&](PartialOp op) { partials.push_back(op); });
  if (loop.getRank() != 1 || !loop.isNormalized() ||
      loop.getNumResults() != 0 || partials.size() > 1)
    return loop.emitOpError("is not a loop of tasks as attn-tile writes them");
  if (!partials.empty() && failed(checkPartial(partials.front(), loop, chip)))
    return failure();

  std::string kind = "elements";
  KernelBuilder kernel(loop);
  if (auto chunks = loop.getOps<ChunksOp>(); !chunks.empty()) {
    FailureOr<BlockNeeds> needs = getBlockNeeds(*chunks.begin(), chip);
    if (failed(needs))
      return failure();
    kind = (*chunks.begin()).isRecurrent() ? "recurrent" : "chunks";
    kernel.emitRetention(*needs);
  } else if (partials.empty()) {
    kernel.emitElementwise();
  } else {
    kind = partials.front().getSchedule().getLoopName();
    if (partials.front().getHeads())
      kind += "_shares";
    kernel.emitAttention(partials.front(), chip);
  }
  kernel.outline(kernels, kind);
  return success();
}

LogicalResult lowerProduct(ProductOp op, const Chip &chip,
                           SymbolTable &kernels) {
  FailureOr<SmallVector<BlockLoop>> loops = expandProduct(op, chip);
  if (failed(loops))
    return failure();
  for (const BlockLoop &blocks : *loops) {
    KernelBuilder kernel(blocks.loop);
    kernel.emitBlocks(blocks.threads, blocks.sharedBytes);
    kernel.outline(kernels, blocks.kind);
  }
  return success();
}

struct LowerNVGPU : impl::LowerNVGPUPassBase<LowerNVGPU> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Target> target = Target::of(module);
    if (failed(target))
      return signalPassFailure();
    if (!target->gpu) {
      emitError(module.getLoc(), "the target is no GPU; see attn-set-target");
      return signalPassFailure();
    }

    if (failed(reportFromKernels(module)))
      return signalPassFailure();
    SmallVector<scf::ForallOp> loops;
    for (auto function : module.getOps<func::FuncOp>())
      function.walk<WalkOrder::PreOrder>([&](scf::ForallOp loop) {
        loops.push_back(loop);
        return WalkResult::skip();
      });
    SymbolTable symbols(module);
    SymbolTable kernels(createKernelModule(module, symbols));
    for (scf::ForallOp loop : loops)
      if (failed(lowerLoop(loop, *target->gpu, kernels)))
        return signalPassFailure();

    SmallVector<ProductOp> products;
    module.walk([&](ProductOp op) { products.push_back(op); });
    for (ProductOp op : products)
      if (failed(lowerProduct(op, *target->gpu, kernels)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace attn
