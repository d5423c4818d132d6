// The kernel of a loop of attn.partial: a block for each task, or a queue.

#include "lib/Backend/NVGPU/Attention/KeyFeed.h"
#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/StagingPlan.h"
#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Backend/NVGPU/Resources.h"

using namespace mlir;

namespace attn::nvgpu {

static LogicalResult checkPartial(PartialOp op, const Chip &chip) {
  auto loop = op->getParentOfType<scf::ForallOp>();
  for (Operation *at = op->getParentOp(); at != loop; at = at->getParentOp())
    if (auto branch = dyn_cast<scf::IfOp>(at); !branch || branch.elseBlock())
      return op.emitOpError("may only stand in an scf.if without else");
  SmallVector<Value> stored = {op.getOutput()};
  for (auto [operand, load] : llvm::zip(op.getOperands(), op.getLoadRegions()))
    if (load.empty())
      stored.push_back(operand);
  for (Value operand : stored)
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

LogicalResult emitAttentionKernel(KernelBuilder &kernel, PartialOp op,
                                  const Chip &chip) {
  if (failed(checkPartial(op, chip)))
    return failure();
  prepareScore(op);
  if (TileShape shape(op); shape.wgmma) {
    launchWgmmaKernel(kernel, op, chip);
  } else {
    kernel.beginLaunch(
        kernel.tasks, shape.threads(),
        KeyFeed::measure(op, chip, StagingPlan(op, chip).sharedBytes));
    kernel.emitTask(kernel.block(), {}, [&](PartialOp copy) {
      emitMmaKeyLoop(kernel.b, copy, chip);
    });
  }
  std::string kind = op.getSchedule().getLoopName().str();
  kernel.outline(op.getHeads() ? kind + "_shares" : kind,
                 /*usesTensorCores=*/true);
  return success();
}

} // namespace attn::nvgpu
