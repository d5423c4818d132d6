// The frame of a Hopper kernel: the host's part, barriers, then the split into
// roles. Each role runs through the tasks.

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/StagingPlan.h"
#include "lib/Backend/NVGPU/Attention/WgmmaFp8.h"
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

/// Those of the first warpgroup that have work.
static int producerWarps(const TileShape &shape) {
  return shape.problem.paged || shape.problem.isComputed[kKey] ? 4 : 1;
}

// A multiprocessor has 512 registers for each thread of a warpgroup. The
// producer needs few, and gives the rest to the consumers.
static int producerRegisters(const TileShape &shape) {
  if (shape.warps == 12)
    return 32;
  return shape.problem.paged ? 72 : shape.problem.isComputed[kKey] ? 56 : 40;
}
int consumerRegisters(const TileShape &shape) {
  return shape.warps == 12 ? 160 : (504 - producerRegisters(shape)) / 2;
}

/// Several heads need not fill Q's tile, and wgmma reads all of it.
static void clearQueries(const TileShape &shape, SwizzledLayout queries,
                         Expr thread) {
  Builder &b = thread.builder();
  forLoop(b, thread * chunkBytes, queries.size(), shape.threads() * chunkBytes,
          {}, [&](Expr offset) {
            store(sharedPointer(offset), Exprs(4, thread.like(0)));
          });
  fenceAsyncProxy(b);
}

/// Emits host code that describes the operands of `op` to TMA.
static TensorMaps emitTensorMaps(Builder &b, PartialOp op,
                                 const std::optional<Fp8Tiles> &fp8) {
  TileShape shape(op);
  Expr one = i32Constant(b, 1), keys = one.like(shape.keyTile);
  Expr queries = one.like(shape.queryTile), heads = one;
  if (Exprs sizes = Strided(b, op.getQuery()).sizes;
      op.getHeads() && sizes.size() > 2) {
    queries = clamp(atRows(sizes).toI32(), 1, shape.queryTile);
    heads = shape.queryTile / queries;
  }
  TensorMaps maps = {.queryRows = queries * heads};
  if (op.getPageTable()) {
    // The highest power of two that divides both a page and a tile.
    Expr both = Strided(b, op.getKey()).rows().toI32() | shape.keyTile;
    keys = maps.pageRows = both & -both;
  }
  auto describe = [&](unsigned operand, Expr rows, Expr matrices) -> TensorMap {
    if (fp8)
      return {fp8->bytes[operand].getMemory(b), rows, matrices};
    if (shape.problem.isComputed[operand])
      return {};
    return {Strided(b, op->getOperand(operand)), rows, matrices};
  };
  maps.query = describe(kQuery, queries, heads);
  maps.key = describe(kKey, keys, one);
  maps.value = describe(kValue, keys, one);
  return maps;
}

void launchWgmmaKernel(KernelBuilder &kernel, PartialOp op, const Chip &chip) {
  Builder &b = kernel.b;
  TileShape shape(op);
  std::optional<Fp8Tiles> fp8 = Fp8Tiles::find(op, chip);
  if (shape.wgmma.getFp8() && !fp8)
    emitRemark(op.getLoc()) << "multiplies 16-bit numbers rather than fp8: "
                            << Fp8Tiles::whyNot(op, chip);
  TensorMaps maps = emitTensorMaps(b, op, fp8);
  TaskQueue queue(kernel.tasks, shape.wgmma.getPersistent(),
                  /*areEven=*/op.getMask().empty());
  kernel.beginLaunch(queue.getBlocks(), shape.threads(),
                     fp8             ? fp8->sharedBytes
                     : op.hasLoads() ? measureComputedTiles(op, chip)
                                     : StagingPlan(op, chip).sharedBytes);

  int producers = producerWarps(shape);
  Rings rings(b, shape);
  if (fp8)
    fp8->place(rings);
  Expr thread = threadIndex(b);
  ifThen(equal(thread, 0), {}, [&] {
    rings.queries.init(b, shape.warps,
                       shape.problem.isComputed[kQuery] && !fp8 ? producers
                                                                : 1);
    for (const Ring &ring : {rings.keys, rings.values})
      ring.init(b, shape.warps, op.hasLoads() ? producers : 1);
    rings.storedValues.init(b, producers);
    if (queue.hasCounter())
      rings.tasks.init(b, shape.warps + producers - 1);
    MBarrier(i32Constant(b, rings.producerBarrier)).init(1);
    NVVM::FenceMbarrierInitOp::create(b);
  });
  if (op.getHeads())
    clearQueries(shape, fp8 ? fp8->queries() : shape.queries(), thread);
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
        Expr own = producers == 1 ? warp.like(0) : warp;
        ifThen(warp < producers, {}, [&] {
          emitProducer(b, chip, rings, maps, own, loopOf(equal(own, 0)));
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
