#include "lib/Backend/NVGPU/Attention/AttentionKernel.h"

#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/PrepareScore.h"
#include "lib/Backend/NVGPU/Resources.h"

using namespace mlir;

namespace attn::nvgpu {

static LogicalResult checkPartial(PartialOp op, const Chip &chip) {
  auto loop = op->getParentOfType<scf::ForallOp>();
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

LogicalResult emitAttentionKernel(KernelBuilder &kernel, PartialOp op,
                                  const Chip &chip) {
  if (failed(checkPartial(op, chip)))
    return failure();
  prepareScore(op);
  Builder &b = kernel.b;
  TileShape shape(op);
  int sharedBytes = StagingPlan(op, chip).sharedBytes;
  if (shape.wgmma) {
    TensorMaps maps = emitTensorMaps(b, op);
    TaskQueue queue(kernel.tasks, shape.wgmma.getPersistent(),
                    /*areEven=*/op.getMask().empty());
    kernel.beginLaunch(queue.getBlocks(), shape.threads(), sharedBytes);
    emitWgmmaKernel(b, op, chip, maps, queue,
                    std::bind_front(&KernelBuilder::emitTask, &kernel));
    kernel.endLaunch();
    queue.release();
  } else {
    kernel.beginLaunch(kernel.tasks, shape.threads(), sharedBytes);
    kernel.emitTask(kernel.block(), {},
                    [&](PartialOp copy) { emitMmaKeyLoop(b, copy, chip); });
  }
  std::string kind = op.getSchedule().getLoopName().str();
  kernel.outline(op.getHeads() ? kind + "_shares" : kind,
                 /*usesTensorCores=*/true);
  return success();
}

} // namespace attn::nvgpu
