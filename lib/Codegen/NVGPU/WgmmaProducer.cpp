// The warp that feeds a Hopper kernel: it asks TMA for each tile as soon as the
// tile's stage is free.

#include "lib/Codegen/Common/Regions.h"
#include "lib/Codegen/NVGPU/Instructions.h"
#include "lib/Codegen/NVGPU/WgmmaRoles.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// One head's matrix, as TMA sees it.
struct Source {
  Value map;
  Exprs batch;
  SwizzledLayout layout;
  /// Those of the layout that a copy fills.
  Term rows;

  /// Starts to copy a tile from `firstRow` on. What lies outside the tensor
  /// arrives as zeros.
  void copy(Expr firstRow, Expr offset, const MBarrier &done) const {
    constexpr int panelColumns = SwizzledLayout::panelBytes / 2;
    Builder &b = offset.builder();
    Type clusterPointer = LLVM::LLVMPointerType::get(
        b.getContext(),
        static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
    Expr isElected = electOne(b);
    done.arriveIf(isElected,
                  rows.materialize(b, offset.type()) *
                      (layout.panels() * SwizzledLayout::panelBytes));
    ifThen(isElected, {}, [&] {
      for (int panel = 0; panel < layout.panels(); ++panel) {
        SmallVector<Value> at{offset.like(panel * panelColumns), firstRow};
        llvm::append_range(at, llvm::reverse(batch));
        // A block's own addresses are also its cluster's. A cast would get
        // there by way of a generic pointer.
        Value target = LLVM::IntToPtrOp::create(
            b, clusterPointer,
            sharedAddress(offset + panel * layout.panelSize()).value());
        NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
            b, target, map, at, done.pointer, /*im2colOffsets=*/{},
            /*multicastMask=*/{}, /*l2CacheHint=*/{}, NVVM::TMALoadMode::TILE,
            /*isCTAOnly=*/false, /*group=*/{}, /*predicate=*/{});
      }
    });
  }
};

class Producer {
public:
  Producer(Builder &b, Rings rings, const TensorMaps &maps)
      : b(b), rings(rings), maps(maps), ownParity(i32Constant(b, 0)) {}

  void emitTask(PartialOp op);
  Carried carried() { return {rings, ownParity}; }

private:
  void copyShortValues(const Source &values, const KeyTile &keys, Expr tile);

  Builder &b;
  Rings rings;
  TensorMaps maps;
  Expr ownParity;
};

} // namespace

void Producer::emitTask(PartialOp op) {
  TileShape shape(op);
  Operands operands(b, op);
  auto source = [&](Value map, const Strided &operand, SwizzledLayout layout) {
    return Source{map, operands.batchIn(operand, operands.origin), layout,
                  layout.rows};
  };
  Source queries = source(maps.query, operands.query, shape.queries());
  queries.rows = maps.queryRows;
  Source keys = source(maps.key, operands.key, shape.keys());
  Source values = source(maps.value, operands.value, shape.values());
  auto produce = [](const Source &from, Expr row, const Ring &to, Expr tile) {
    to.waitUntilFree(tile);
    from.copy(row, to.offsetOf(tile), to.full(tile));
  };

  Expr steps = Expr(b, op.getSteps()).toI32();
  Expr length = ArrayRef(operands.value.sizes).drop_back().back().toI32();
  ifThen(steps > 0, *this, [&] {
    forLoop(b, 0, steps, 1, ownParity, [&](Expr step) {
      KeyTile range = inlineKeys(op, step);
      Expr tile = rings.firstKeyTile + step;
      produce(keys, range.begin, rings.keys, tile);
      // Q comes second, as its one stage is the last to be released.
      ifThen(equal(step, 0), {}, [&] {
        produce(queries, operands.origin.back(), rings.queries,
                rings.queryTile);
      });
      ifThen(
          range.end < min(range.begin + shape.keyTile, length), ownParity,
          [&] { copyShortValues(values, range, tile); },
          [&] { produce(values, range.begin, rings.values, tile); });
    });
    rings.endTask(steps);
  });
}

/// TMA copies whole tiles, and the rows past a sequence's end may hold NaN,
/// which even a zero weight would spread. The producer receives such a tile
/// itself and clears those rows before it hands the tile over.
void Producer::copyShortValues(const Source &values, const KeyTile &keys,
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
  fenceAsyncProxy(b);
  syncWarp(b);
  rings.values.full(tile).arriveIf(electOne(b));
}

void emitProducer(Builder &b, Rings rings, const TensorMaps &maps,
                  TaskLoop forEachTask) {
  Producer producer(b, rings, maps);
  forEachTask(producer, [&](PartialOp op) { producer.emitTask(op); });
}

} // namespace attn::nvgpu
