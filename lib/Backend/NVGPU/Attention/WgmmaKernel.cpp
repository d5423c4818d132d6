// The frame of a Hopper kernel: barriers, then the split into roles.

#include "lib/Backend/NVGPU/Attention/WgmmaRoles.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {

Rings::Rings(Builder &b, const TileShape &shape)
    : queries{0, shape.barriersOffset(), shape.queries().size(), 1},
      keys{shape.keysOffset(), queries.barriersEnd(), shape.keys().size(),
           shape.stages},
      values{shape.valuesOffset(), keys.barriersEnd(), shape.values().size(),
             shape.stages},
      tasks{values.barriersEnd(), values.barriersEnd() + MBarrier::bytes, 4, 2},
      producerBarrier(tasks.barriersEnd()), queryTile(i32Constant(b, 0)),
      firstKeyTile(queryTile) {}

void Rings::endTask(Expr steps) {
  queryTile = queryTile + 1;
  firstKeyTile = firstKeyTile + steps;
}

// A multiprocessor has 512 registers for each thread of a warpgroup. The
// producer needs few, and gives the rest to the consumers.
static int producerRegisters(const TileShape &shape) {
  return shape.warps == 12 ? 32 : shape.problem.paged ? 56 : 40;
}
int consumerRegisters(const TileShape &shape) {
  return shape.warps == 12 ? 160 : shape.problem.paged ? 224 : 232;
}

/// Several heads need not fill Q's tile, and wgmma reads all of it.
static void clearQueries(const TileShape &shape, Expr thread) {
  Builder &b = thread.builder();
  forLoop(b, thread * chunkBytes, shape.queries().size(),
          shape.threads() * chunkBytes, {}, [&](Expr offset) {
            store(sharedPointer(offset), Exprs(4, thread.like(0)));
          });
  fenceAsyncProxy(b);
}

void emitWgmmaKernel(Builder &b, PartialOp op, const Chip &chip,
                     const TensorMaps &maps, const TaskQueue &queue,
                     TaskEmitter emitTask) {
  TileShape shape(op);
  Rings rings(b, shape);
  Expr thread = threadIndex(b);
  ifThen(equal(thread, 0), {}, [&] {
    for (const Ring &ring : {rings.queries, rings.keys, rings.values})
      ring.init(b, shape.warps);
    if (queue.hasCounter())
      rings.tasks.init(b, shape.warps + producerWarps(shape) - 1);
    MBarrier(i32Constant(b, rings.producerBarrier)).init(1);
    NVVM::FenceMbarrierInitOp::create(b);
  });
  if (op.getHeads())
    clearQueries(shape, thread);
  syncBlock(b);

  auto loopOf = [&](Expr draws) {
    return [&, draws](const Carried &variables,
                      function_ref<void(PartialOp)> lower) {
      queue.forEach(rings.tasks, draws, variables,
                    [&](Expr task) { emitTask(task, variables, lower); });
    };
  };
  Expr warp = uniform(thread / warpSize);
  ifThen(
      warp < 4, {},
      [&] {
        NVVM::SetMaxRegisterOp::create(b, producerRegisters(shape),
                                       NVVM::SetMaxRegisterAction::decrease);
        Expr own = producerWarps(shape) == 1 ? warp.like(0) : warp;
        ifThen(warp < producerWarps(shape), {}, [&] {
          emitProducer(b, rings, maps, own, loopOf(equal(own, 0)));
        });
      },
      [&] {
        NVVM::SetMaxRegisterOp::create(b, consumerRegisters(shape),
                                       NVVM::SetMaxRegisterAction::increase);
        emitConsumer(b, shape, chip, rings, warp - 4,
                     loopOf(constant(b, b.getI1Type(), 0)));
      });
}

} // namespace attn::nvgpu
