// Chooses the kind of kernel for each parallel loop. A task that holds a
// tiled op, such as attn.partial, takes a block; any other takes a thread.

#include "attn/Passes.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Host/Failures.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace attn::nvgpu;

namespace attn {
#define GEN_PASS_DEF_LOWERNVGPUPASS
#include "attn/Passes.h.inc"

namespace {

void emitElementKernel(KernelBuilder &kernel) {
  constexpr int threads = 256;
  kernel.beginLaunch(ceilDiv(kernel.tasks, threads), threads, 0);
  Expr task = kernel.block() * threads + threadIndex(kernel.b).toIndex();
  ifThen(task < kernel.tasks, {}, [&] { kernel.emitTask(task); });
  kernel.outline("elements");
}

LogicalResult lowerLoop(scf::ForallOp loop, const Chip &chip,
                        SymbolTable &kernels) {
  SmallVector<PartialOp> partials;
  loop.walk([&](PartialOp op) { partials.push_back(op); });
  if (loop.getRank() != 1 || !loop.isNormalized() ||
      loop.getNumResults() != 0 || partials.size() > 1)
    return loop.emitOpError("is not a loop of tasks as attn-tile writes them");

  KernelBuilder kernel(loop, kernels);
  if (!partials.empty())
    return emitAttentionKernel(kernel, partials.front(), chip);
  if (auto backward = loop.getOps<PartialBackwardOp>(); !backward.empty())
    return emitBackwardKernel(kernel, *backward.begin(), chip);
  if (auto chunks = loop.getOps<ChunksOp>(); !chunks.empty())
    return emitChunksKernel(kernel, *chunks.begin(), chip);
  emitElementKernel(kernel);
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

    module.walk(replaceWithTasks);
    if (failed(reportFromKernels(module)))
      return signalPassFailure();
    SmallVector<scf::ForallOp> loops;
    for (auto function : module.getOps<func::FuncOp>())
      function.walk<WalkOrder::PreOrder>([&](scf::ForallOp loop) {
        loops.push_back(loop);
        return WalkResult::skip();
      });
    SymbolTable kernels(createKernelModule(module));
    for (scf::ForallOp loop : loops)
      if (failed(lowerLoop(loop, *target->gpu, kernels)))
        return signalPassFailure();

    SmallVector<ProductOp> products;
    module.walk([&](ProductOp op) { products.push_back(op); });
    for (ProductOp op : products)
      if (failed(emitProductKernels(op, *target->gpu, kernels)))
        return signalPassFailure();
  }
};

} // namespace
} // namespace attn
