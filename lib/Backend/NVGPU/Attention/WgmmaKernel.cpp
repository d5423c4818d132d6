// The frame of a Hopper kernel: the host's part, barriers, then the split into
// roles. Each role runs through the tasks.

#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/StagingPlan.h"
#include "lib/Backend/NVGPU/Attention/WgmmaRoles.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/TaskQueue.h"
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

/// Emits host code that describes the operands of `op` to TMA.
static TensorMaps emitTensorMaps(Builder &b, PartialOp op) {
  TileShape shape(op);
  Expr one = i32Constant(b, 1), keys = one.like(shape.keyTile);
  Expr queries = one.like(shape.queryTile), heads = one;
  if (Exprs sizes = Strided(b, op.getQuery()).sizes;
      op.getHeads() && sizes.size() > 2) {
    queries = clamp(atRows(sizes).toI32(), 1, shape.queryTile);
    heads = shape.queryTile / queries;
  }
  TensorMaps maps = {.query = {Strided(b, op.getQuery()), queries, heads},
                     .queryRows = queries * heads};
  Strided key(b, op.getKey());
  if (op.getPageTable()) {
    // The highest power of two that divides both a page and a tile.
    Expr both = key.rows().toI32() | shape.keyTile;
    keys = maps.pageRows = both & -both;
  }
  maps.key = {key, keys, one};
  maps.value = {Strided(b, op.getValue()), keys, one};
  return maps;
}

void launchWgmmaKernel(KernelBuilder &kernel, PartialOp op, const Chip &chip) {
  Builder &b = kernel.b;
  TileShape shape(op);
  TensorMaps maps = emitTensorMaps(b, op);
  TaskQueue queue(kernel.tasks, shape.wgmma.getPersistent(),
                  /*areEven=*/op.getMask().empty());
  kernel.beginLaunch(queue.getBlocks(), shape.threads(),
                     StagingPlan(op, chip).sharedBytes);

  // Those of the first warpgroup that have work.
  int producerWarps = shape.problem.paged ? 4 : 1;
  Rings rings(b, shape);
  Expr thread = threadIndex(b);
  ifThen(equal(thread, 0), {}, [&] {
    for (const Ring &ring : {rings.queries, rings.keys, rings.values})
      ring.init(b, shape.warps);
    if (queue.hasCounter())
      rings.tasks.init(b, shape.warps + producerWarps - 1);
    MBarrier(i32Constant(b, rings.producerBarrier)).init(1);
    NVVM::FenceMbarrierInitOp::create(b);
  });
  if (op.getHeads())
    clearQueries(shape, thread);
  syncBlock(b);

  auto loopOf = [&](Expr draws) {
    return [&, draws](const Carried &variables,
                      function_ref<void(PartialOp)> lower) {
      queue.forEach(rings.tasks, draws, variables, [&](Expr task) {
        kernel.emitTask(task, variables, lower);
      });
    };
  };
  Expr warp = uniform(thread / warpSize);
  ifThen(
      warp < 4, {},
      [&] {
        NVVM::SetMaxRegisterOp::create(b, producerRegisters(shape),
                                       NVVM::SetMaxRegisterAction::decrease);
        Expr own = producerWarps == 1 ? warp.like(0) : warp;
        ifThen(warp < producerWarps, {}, [&] {
          emitProducer(b, rings, maps, own, loopOf(equal(own, 0)));
        });
      },
      [&] {
        NVVM::SetMaxRegisterOp::create(b, consumerRegisters(shape),
                                       NVVM::SetMaxRegisterAction::increase);
        emitConsumer(b, shape, chip, rings, warp - 4,
                     loopOf(constant(b, b.getI1Type(), 0)));
      });
  kernel.endLaunch();
  queue.release();
}

} // namespace attn::nvgpu
