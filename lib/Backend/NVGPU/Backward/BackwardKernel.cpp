// The kernel of a loop of attn.partial_backward: a block for each task.

#include "lib/Backend/NVGPU/Backward/BackwardShape.h"
#include "lib/Backend/NVGPU/Backward/PrepareDerivative.h"
#include "lib/Backend/NVGPU/Backward/Sweep.h"
#include "lib/Backend/NVGPU/Kernels.h"

using namespace mlir;

namespace attn::nvgpu {

static LogicalResult check(PartialBackwardOp op, const Chip &chip) {
  if (op.getAdds())
    return op.emitOpError("cannot add to its gradients on a GPU");
  for (Value operand : std::initializer_list<Value>{
           op.getQuery(), op.getKey(), op.getValue(), op.getOutputGradient(),
           ownGradientOf(op), op.getValueGradient()})
    if (operand && !cast<MemRefType>(operand.getType()).isLastDimUnitStride())
      return op.emitOpError(
          "needs the operands that attn-align-operands gives");
  std::string obstacle = BackwardShape(op).whyNotOn(chip);
  if (!obstacle.empty())
    return emitError(op.getLoc())
           << "the schedule " << op.getSchedule() << " cannot run on "
           << chip.name << ": " << obstacle;
  return success();
}

static StringRef nameKernel(PartialBackwardOp op) {
  if (op.getStreamsKeys())
    return "dq";
  if (op.getValueGradient())
    return op.getKeyGradient() ? "dk_dv" : "dv";
  return "dk";
}

LogicalResult emitBackwardKernel(KernelBuilder &kernel, PartialBackwardOp op,
                                 const Chip &chip) {
  if (failed(check(op, chip)))
    return failure();
  StringRef name = nameKernel(op);
  prepareDerivative(op);
  kernel.beginLaunch(kernel.tasks, BackwardShape(op).threads(),
                     planStaging(op, chip).sharedBytes);
  kernel.emitTask(kernel.block());
  auto copy = *kernel.b.getBlock()->getOps<PartialBackwardOp>().begin();
  emitSweep(kernel.b, copy, chip);
  copy.erase();
  kernel.outline(name, /*usesTensorCores=*/true);
  return success();
}

} // namespace attn::nvgpu
