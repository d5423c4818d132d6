// The producers of a Hopper kernel whose K and V have load regions. They
// convert one of the two while the stored bytes of the other are on their way.

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Attention/StagingPlan.h"
#include "lib/Backend/NVGPU/Attention/WgmmaRoles.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Loads/ComputedTile.h"
#include "lib/Backend/NVGPU/Wgmma.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// The shared memory for stored bytes. Q's lie over those of K and V.
struct Staging {
  Staging(PartialOp op, const Chip &chip);

  int offset, end;
  /// For K, V and perhaps Q.
  SmallVector<LoadPlan, 0> plans;
};

/// One computed operand.
struct Feed {
  Feed(const LoadPlan &plan, Expr staging)
      : tile(plan, warpgroupSize), staging(staging),
        held(tile.holdNothing(staging.builder())) {}

  void request(ComputedTile::Locate locate) {
    tile.request(staging, locate, held);
    commitCopies(staging.builder());
  }
  void convert(ComputedTile::Locate locate, SwizzledLayout layout,
               const Ring &ring, Expr number) {
    ring.waitUntilFree(number);
    Type type = getElementTypeOrSelf(tile.plan.op->getOperand(kQuery));
    tile.convert(staging, locate, held, {layout, ring.offsetOf(number), type});
    ring.handOver(number);
  }

  ComputedTile tile;
  Expr staging;
  ComputedTile::Held held;
};

} // namespace

Staging::Staging(PartialOp op, const Chip &chip)
    : offset(llvm::alignTo(StagingPlan(op, chip).sharedBytes, chunkBytes)) {
  TileShape shape(op);
  int room = static_cast<int>(chip.sharedBytes) - offset;
  end = offset;
  for (unsigned operand : {kKey, kValue})
    if (auto plan = shape.planLoad(operand, offset + room - end))
      end += plans.emplace_back(*plan).stagingBytes;
  if (!shape.problem.isComputed[kQuery])
    return;
  unsigned columns = op.getQuery().getType().getRank() - 1;
  unsigned varying = std::min(op.getHeads() ? 2U : 1U, columns);
  plans.emplace_back(
      op, kQuery,
      TileCut{shape.queryTile, shape.keyWidth, columns, columns - varying},
      room);
  end = std::max(end, offset + plans.back().stagingBytes);
}

int measureComputedTiles(PartialOp op, const Chip &chip) {
  return Staging(op, chip).end;
}

void produceComputedTiles(PartialOp op, const Chip &chip,
                          const TensorMaps &maps, Rings &rings, Expr warp) {
  Builder &b = warp.builder();
  TileShape shape(op);
  Operands operands(b, op);
  Staging staging(op, chip);
  Expr steps = Expr(b, op.getSteps()).toI32(),
       start = steps.like(staging.offset);
  auto waitAndMeet = [&] {
    waitForCopies(b, 0);
    syncProducers(b);
  };
  // Rows past a tile's end repeat its last one.
  auto keysOf = [&](const Strided &operand, Expr step) {
    return [&, keys = inlineKeys(op, step)](Expr row) {
      Exprs point = operands.batchIn(operand, operands.origin);
      point.append({min(keys.begin + row, keys.end - 1), row.like(0)});
      return point;
    };
  };
  auto computeQueries = [&] {
    auto locate = [&](Expr row) {
      Exprs at = operands.coordinatesOf(min(row, operands.rows - 1));
      Exprs point = operands.batchIn(operands.query, at);
      point.append({at.back(), row.like(0)});
      return point;
    };
    Feed queries(staging.plans.back(), start);
    queries.request(locate);
    waitAndMeet();
    queries.convert(locate, shape.queries(), rings.queries, rings.queryTile);
    syncProducers(b);
  };

  ifThen(steps > 0, rings, [&] {
    if (shape.problem.isComputed[kQuery])
      computeQueries();
    Feed keys(staging.plans[0], start);
    Feed values(staging.plans[1], start + staging.plans[0].stagingBytes);
    keys.request(keysOf(operands.key, steps.like(0)));
    waitAndMeet();
    forLoop(b, 0, steps, 1, keys.held, [&](Expr step) {
      Expr tile = rings.firstKeyTile + step;
      values.request(keysOf(operands.value, step));
      keys.convert(keysOf(operands.key, step), shape.keys(), rings.keys, tile);
      if (!shape.problem.isComputed[kQuery])
        ifThen(equal(step | warp, 0), {},
               [&] { produceQueries(operands, maps, shape.queries(), rings); });
      waitAndMeet();
      ifThen(step + 1 < steps, keys.held,
             [&] { keys.request(keysOf(operands.key, step + 1)); });
      values.convert(keysOf(operands.value, step), shape.values(), rings.values,
                     tile);
      waitAndMeet();
    });
    rings.endTask(steps);
  });
}

} // namespace attn::nvgpu
