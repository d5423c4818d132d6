// What feeds a Hopper kernel: a warp that asks TMA for each tile as soon as the
// tile's stage is free, or four that fetch the tiles from pages.

#include "lib/Backend/NVGPU/Attention/WgmmaFp8.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/SharedTile.h"
#include "lib/Emit/Regions.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// The producer's part of one task.
struct Producer {
  void emit();
  void emitPaged(Expr warp);
  void copyPages(const TensorMap &map, const Strided &cache,
                 const KeyTile &keys, SwizzledLayout layout, const Ring &ring,
                 Expr tile);
  void copyShortValues(const TileSource &values, const KeyTile &keys,
                       Expr tile);

  Builder &b;
  PartialOp op;
  const TensorMaps &maps;
  Rings &rings;
  /// Of the barrier that only the producer uses.
  Expr &ownParity;
  TileShape shape{op};
  Operands operands{b, op};
};

} // namespace

void produceQueries(const Operands &operands, const TensorMaps &maps,
                    SwizzledLayout layout, const Rings &rings) {
  TileSource{maps.query, operands.batchIn(operands.query, operands.origin),
             layout, maps.queryRows}
      .produce(operands.origin.back(), rings.queries, rings.queryTile);
}

/// Copies one tile of K or V with cp.async, which takes pages of any size. Rows
/// past the tile's end repeat its last one.
static void gather(const Strided &cache, function_ref<Expr(Expr key)> offsetOf,
                   const KeyTile &keys, SwizzledLayout layout, const Ring &ring,
                   Expr tile) {
  Builder &b = tile.builder();
  // Each lane looks up a few rows, while the stage may still be in use.
  Expr lane = unhoistable(threadIndex(b)) % warpSize;
  Exprs offsets;
  for (int first = 0; first < layout.rows; first += warpSize)
    offsets.push_back(offsetOf(min(keys.begin + lane + first, keys.end - 1)));
  ring.waitUntilFree(tile);

  constexpr int rowsAtOnce = warpSize / SwizzledLayout::chunksInPanel;
  for (auto [i, offset] : llvm::enumerate(offsets)) {
    int first = static_cast<int>(i) * warpSize;
    int count = std::min(warpSize, layout.rows - first);
    // Unrolled further, the addresses would not fit a producer's registers.
    forLoop(b, 0, uniform(lane.like(count)), 4 * rowsAtOnce, {}, [&](Expr top) {
      SharedTile stage{layout, ring.offsetOf(tile), cache.elementType};
      stage.fromRow(top + first)
          .copyRowsAsync(4 * rowsAtOnce, warpSize, [&](Expr row) {
            return globalPointer(cache, readLane(offset.toI64(), top + row));
          });
    });
  }
  commitCopies(b);
  waitForCopies(b, 0);
  fenceAsyncProxy(b);
  syncWarp(b);
  ring.full(tile).arriveIf(equal(lane, 0));
}

/// Copies a whole tile with TMA, in parts that each lie in one page.
void Producer::copyPages(const TensorMap &map, const Strided &cache,
                         const KeyTile &keys, SwizzledLayout layout,
                         const Ring &ring, Expr tile) {
  // Each lane looks up one part, while the stage may still be in use.
  Expr lane = unhoistable(threadIndex(b)) % warpSize;
  Expr key = min(keys.begin + lane * maps.pageRows, keys.end - 1);
  Expr page = operands.pageOf(cache, key), row = key % cache.rows().toI32();
  Expr head = operands.coordinateIn(cache, 1, operands.origin);
  ring.waitUntilFree(tile);

  Expr isElected = electOne(b);
  ring.full(tile).arriveIf(isElected, layout.size());
  forLoop(b, 0, layout.rows / maps.pageRows, 1, {}, [&](Expr part) {
    Exprs corner = {readLane(page, part), head, readLane(row, part),
                    row.like(0)};
    Expr offset =
        ring.offsetOf(tile) + part * maps.pageRows * SwizzledLayout::panelBytes;
    ifThen(isElected, {},
           [&] { map.copy(corner, layout, offset, ring.full(tile)); });
  });
}

/// A warp that gathers waits for its copy, so two take turns at K, and two at
/// V.
void Producer::emitPaged(Expr warp) {
  Expr steps = Expr(b, op.getSteps()).toI32();
  auto fetch = [&](const TensorMap &map, const Strided &cache, auto offsetOf,
                   SwizzledLayout layout, const Ring &ring) {
    forLoop(b, (rings.firstKeyTile ^ warp) & 1, steps, 2, {}, [&](Expr step) {
      KeyTile keys = inlineKeys(op, step);
      Expr tile = rings.firstKeyTile + step;
      // A part must be whole periods of the swizzle.
      Expr suitsTma = maps.pageRows >= SwizzledLayout::period;
      suitsTma = suitsTma & equal(keys.begin & (maps.pageRows - 1), 0);
      suitsTma = suitsTma & equal(keys.end - keys.begin, shape.keyTile);
      ifThen(
          suitsTma, {},
          [&] { copyPages(map, cache, keys, layout, ring, tile); },
          [&] {
            gather(cache, std::bind_front(offsetOf, &operands), keys, layout,
                   ring, tile);
          });
    });
  };
  ifThen(steps > 0, rings, [&] {
    ifThen(equal(warp, 3), {},
           [&] { produceQueries(operands, maps, shape.queries(), rings); });
    ifThen(
        warp < 2, {},
        [&] {
          fetch(maps.key, operands.key, &Operands::keyOffset, shape.keys(),
                rings.keys);
        },
        [&] {
          fetch(maps.value, operands.value, &Operands::valueOffset,
                shape.values(), rings.values);
        });
    rings.endTask(steps);
  });
}

void Producer::emit() {
  auto source = [&](TensorMap map, const Strided &operand,
                    SwizzledLayout layout) {
    return TileSource{map, operands.batchIn(operand, operands.origin), layout};
  };
  TileSource keys = source(maps.key, operands.key, shape.keys());
  TileSource values = source(maps.value, operands.value, shape.values());

  Expr steps = Expr(b, op.getSteps()).toI32();
  Expr length = operands.value.rows().toI32();
  ifThen(steps > 0, {rings, ownParity}, [&] {
    forLoop(b, 0, steps, 1, ownParity, [&](Expr step) {
      KeyTile range = inlineKeys(op, step);
      Expr tile = rings.firstKeyTile + step;
      keys.produce(range.begin, rings.keys, tile);
      // Q comes second, as its one stage is the last to be released.
      ifThen(equal(step, 0), {},
             [&] { produceQueries(operands, maps, shape.queries(), rings); });
      ifThen(
          range.end < min(range.begin + shape.keyTile, length), ownParity,
          [&] { copyShortValues(values, range, tile); },
          [&] { values.produce(range.begin, rings.values, tile); });
    });
    rings.endTask(steps);
  });
}

/// TMA copies whole tiles, and the rows past a sequence's end may hold NaN,
/// which even a zero weight would spread. The producer receives such a tile
/// itself and clears those rows before it hands the tile over.
void Producer::copyShortValues(const TileSource &values, const KeyTile &keys,
                               Expr tile) {
  Expr offset = rings.values.offsetOf(tile);
  MBarrier received(i32Constant(b, rings.producerBarrier));
  rings.values.waitUntilFree(tile);
  values.copy(keys.begin, offset, received);
  received.wait(ownParity);
  ownParity = ownParity ^ 1;

  // All lanes take the same branches, so ptxas keeps the producer's values in
  // uniform registers.
  forLoop(b, keys.end - keys.begin, values.layout.rows, 1, {}, [&](Expr row) {
    Expr word = offset + row * SwizzledLayout::panelBytes + threadIndex(b) * 4;
    for (int panel = 0; panel < values.layout.panels(); ++panel)
      store(sharedPointer(word + panel * values.layout.panelSize()),
            row.like(0));
  });
  rings.values.handOver(tile);
}

void emitProducer(Builder &b, const Chip &chip, Rings rings,
                  const TensorMaps &maps, Expr warp, TaskLoop forEachTask) {
  Expr ownParity = i32Constant(b, 0);
  forEachTask({rings, ownParity}, [&](PartialOp op) {
    if (std::optional<Fp8Tiles> fp8 = Fp8Tiles::find(op, chip))
      return produceFp8Tiles(*fp8, maps, rings, warp);
    if (op.hasLoads())
      return produceComputedTiles(op, chip, maps, rings, warp);
    Producer producer{b, op, maps, rings, ownParity};
    if (op.getPageTable())
      producer.emitPaged(warp);
    else
      producer.emit();
  });
}

} // namespace attn::nvgpu
