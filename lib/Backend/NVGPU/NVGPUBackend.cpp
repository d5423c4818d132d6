#include "lib/Backend/NVGPU/NVGPUBackend.h"

#include "attn/Passes.h"
#include "lib/Backend/NVGPU/Backward/BackwardShape.h"
#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Backend/NVGPU/Product/Grid.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/NVGPU/Schedules.h"
#include "lib/Lowering/Loops/LinalgTasks.h"
#include "mlir/Conversion/Passes.h"
#include "mlir/Dialect/Affine/Transforms/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn::nvgpu {
namespace {

class NVGPUBackend : public Backend {
public:
  explicit NVGPUBackend(Target target) : Backend(std::move(target)) {}

  llvm::Error checkWidth(StringRef operand, int64_t width) const override {
    if (ShapedType::isDynamic(width))
      return llvm::createStringError("a GPU kernel needs the width of " +
                                     operand + " to be static");
    bool isGradient = operand.starts_with("d");
    int most = isGradient ? maxWidth : maxSlicedWidth;
    if (width < 1 || width > most)
      return llvm::createStringError(
          fmt::format("a GPU kernel takes widths of 1 to {}, and {} has {}",
                      most, operand.str(), width));
    return llvm::Error::success();
  }

  std::optional<ChunkShape>
  chooseChunks(const RecurrenceKind &kind) const override {
    return nvgpu::chooseChunks(kind, *getTarget().gpu);
  }

  bool canRotate(int64_t headWidth) const override {
    return nvgpu::canRotate(headWidth);
  }
  bool canAppend(int64_t) const override { return true; }
  bool canCompute(LoadRegions, unsigned) const override { return true; }
  bool canTransposeInput() const override { return false; }
  /// Tensor cores take two factors of one type.
  bool mixesFactorTypes() const override { return false; }
  bool packsWeights(Value) const override { return false; }

  /// A task without a tile is one thread, and any other is a block.
  Tasks getTasks() const override {
    return {.areLight = true,
            .countIn32Bits = true,
            .outnumberQueryTiles = true,
            .searchTile = 16,
            .recurrenceTasks = 528,
            .shortestSegment = 256,
            .gradientBytes = maxGradientBytes};
  }

  ScheduleAttr chooseSchedule(const Problem &problem) const override {
    if (problem.backward)
      return chooseBackwardSchedule(problem, *getTarget().gpu);
    return nvgpu::chooseSchedule(problem, *getTarget().gpu);
  }

  Choices listChoices(ScheduleAttr schedule, bool decode) const override {
    return nvgpu::listChoices(schedule, decode);
  }

  int64_t mostDecodedQueries(ScheduleAttr decode) const override {
    return decode.getQueryTile();
  }

  Expr countSplits(Expr tiles, Expr keys,
                   ScheduleAttr schedule) const override {
    return nvgpu::countSplits(tiles, keys, schedule);
  }

  LogicalResult distribute(func::FuncOp function, bool) const override {
    for (linalg::LinalgOp op : findHostOps(function)) {
      Builder b(op.getLoc(), op);
      LinalgLoops(b, op).emitElementTasks();
      op->erase();
    }
    return success();
  }

  void addBufferPasses(OpPassManager &pm) const override {
    pm.addPass(createAlignOperandsPass());
    pm.addPass(createPrivatizeSumsPass());
  }
  void addTilePasses(OpPassManager &pm) const override {
    pm.addPass(createSpreadRowSumsPass());
  }
  void addLoopPasses(OpPassManager &pm) const override {
    pm.addPass(createLowerNVGPUPass());
  }
  void addLaunchPasses(OpPassManager &pm) const override {
    pm.addPass(createExpandNVGPUPass());
    OpPassManager &kernels = pm.nest<gpu::GPUModuleOp>();
    kernels.addPass(affine::createAffineExpandIndexOpsPass());
    kernels.addPass(createLowerAffinePass());
    kernels.addPass(createSCFToControlFlowPass());
    kernels.addPass(createConvertNVVMToLLVMPass());
    // These come first, since the next would choose libdevice for their ops.
    kernels.addPass(createConvertMathToLLVMPass());
    kernels.addPass(createArithToLLVMConversionPass());
    kernels.addPass(createConvertGpuOpsToNVVMOps());
    kernels.addPass(createReconcileUnrealizedCastsPass());
    pm.addPass(createEmbedPtxPass());
  }

  Launcher getLauncher() const override {
    return {.countThreads = "attn_rt_multiprocessors",
            .allocate = "attn_rt_device_allocate",
            .release = "attn_rt_device_release",
            .upload = "attn_rt_device_constant"};
  }
};

} // namespace

std::unique_ptr<Backend> createBackend(Target target) {
  return std::make_unique<NVGPUBackend>(std::move(target));
}

} // namespace attn::nvgpu
