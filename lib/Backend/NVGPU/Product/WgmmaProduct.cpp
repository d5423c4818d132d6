// The frame of a product's kernel on Hopper, and its producer. Blocks are
// persistent.

#include "lib/Backend/NVGPU/Product/WgmmaProduct.h"

#include "dialect/Schedules.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Product/ProductKernels.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/NVGPU/TaskQueue.h"
#include "lib/Backend/NVGPU/Tma.h"
#include "lib/Backend/NVGPU/Wgmma.h"
#include "lib/Emit/Tasks.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {

/// Nothing unless every factor is fp8 along the depth, with scales that change
/// only between tiles.
static SmallVector<ScaledBytes, 0> findBytes(ProductOp op) {
  constexpr int side = SwizzledLayout::panelBytes;
  if (!op->hasAttr(kFp8Attr) || !op.getTransposeWeights() ||
      widenToHeads(op, side) > side)
    return {};
  SmallVector<ScaledBytes, 0> all = ScaledBytes::matchAll(op);
  for (auto [bytes, factor] : llvm::zip(all, op->getOperands()))
    if (!bytes.isConstantIn(shapeOf(factor).size() - 1, side))
      return {};
  return all;
}

bool suitsWgmma(ProductOp op, const Chip &chip) {
  return chip.hasWgmma && op.getRank() <= TensorMap::maxRank &&
         (!getElementTypeOrSelf(op.getInput()).isF32() ||
          !findBytes(op).empty());
}

WgmmaTiles::WgmmaTiles(ProductOp op, const Chip &chip)
    : bytes(findBytes(op)), rowsAreColumns(op.getTransposeWeights()),
      elementBytes(bytes.empty() ? 2 : 1), columns(widenToHeads(op, partRows)),
      parts(!op.getLoad(0) && columns == partRows ? 2 : 1),
      sums{8, columns, 1, static_cast<int>(op.getRank())} {
  constexpr int mostStages = 6;
  int stageBytes = weightsOffset() + weights().size();
  int others = consumerWarps * sums.size();
  if (op.hasLoads() && bytes.empty()) {
    int spare = static_cast<int>(chip.sharedBytes) - others -
                2 * (stageBytes + 2 * MBarrier::bytes);
    others += 2 * computed.emplace(op, partRows, columns, depth(), spare / 2)
                      .getStagingBytes();
  }
  int stages =
      std::min(mostStages, (static_cast<int>(chip.sharedBytes) - others) /
                               (stageBytes + 2 * MBarrier::bytes));
  ring = {0, stages * stageBytes + others, stageBytes, stages};
}

namespace {

/// What the host prepares for the producer, and the producer's part of a task.
class Producer {
public:
  Producer(Builder &b, ProductOp op, const WgmmaTiles &tiles);

  void emit(const ProductTask &task, Expr firstTile, Expr steps, Expr warp);

  ProductRows rows;

private:
  Strided memoryOf(unsigned operand) {
    return tiles.bytes.empty() ? Strided(b, op->getOperand(operand))
                               : tiles.bytes[operand].getMemory(b);
  }
  bool isCopied(unsigned operand) {
    return !tiles.computed || !op.getLoad(operand);
  }
  void joinRows(Strided &input);
  void copyTile(const ProductTask &task, Expr tile, Expr step);

  Builder &b;
  ProductOp op;
  const WgmmaTiles &tiles;
  /// For the input and each weight, if it is copied.
  SmallVector<TensorMap> maps;
};

} // namespace

Producer::Producer(Builder &b, ProductOp op, const WgmmaTiles &tiles)
    : rows(b, op), b(b), op(op), tiles(tiles), maps(op.countMatrices()) {
  for (unsigned operand : llvm::seq(op.countMatrices())) {
    if (!isCopied(operand))
      continue;
    Strided memory = memoryOf(operand);
    if (operand == 0 && shapeOf(op.getWeights()[0]).size() == 2)
      joinRows(memory);
    SwizzledLayout layout = operand == 0 ? tiles.input() : tiles.weights();
    Expr one = i32Constant(b, 1);
    maps[operand] = {memory, one.like(layout.rows), one};
  }
}

/// TMA sees the rows of a whole batch as one matrix, if they are evenly spaced.
void Producer::joinRows(Strided &input) {
  Expr count = input.rows(), stride = input.rowStride();
  Expr areEven = constant(b, b.getI1Type(), 1);
  for (size_t i = input.sizes.size() - 2; i-- > 0;) {
    stride = select(equal(count, 1), input.strides[i], stride);
    Expr follows = equal(input.strides[i], count * stride);
    areEven = areEven & (follows | equal(input.sizes[i], 1));
    count = count * input.sizes[i];
  }
  areEven = areEven & (count <= INT32_MAX);
  rows.joinOnlyIf(areEven);
  for (Expr &size : MutableArrayRef(input.sizes).drop_back(2))
    size = select(areEven, 1, size);
  atRows(input.sizes) = select(areEven, count, input.rows());
  atRows(input.strides) = select(areEven, stride, input.rowStride());
}

/// Asks TMA for the factors that it can bring, and arrives.
void Producer::copyTile(const ProductTask &task, Expr tile, Expr step) {
  // Where rows are joined, this is the first row of all.
  Exprs first = delinearize(task.matrix.toIndex() * rows.rows, rows.counts);
  Expr stage = tiles.ring.offsetOf(tile), depth = step * tiles.depth();
  MBarrier full = tiles.ring.full(tile);
  auto copy = [&](unsigned operand, Expr row, Expr column,
                  SwizzledLayout layout, int offset) {
    Exprs corner = llvm::map_to_vector<4>(
        task.batchIn(Strided(b, op->getOperand(operand)), first),
        std::mem_fn(&Expr::toI32));
    corner.append({row, column});
    maps[operand].copy(corner, layout, stage + offset, full);
  };
  Expr parts =
      isCopied(0) ? ceilDiv(task.rows, WgmmaTiles::partRows) : step.like(0);
  Expr weightBytes = step.like(tiles.weights().size());
  if (tiles.computed)
    weightBytes = select(task.hasStoredWeights(op), weightBytes, 0);
  Expr isElected = electOne(b);
  full.arriveIf(isElected, parts * tiles.input().size() + weightBytes);
  ifThen(isElected, {}, [&] {
    for (int part = 0; part < tiles.parts; ++part)
      ifThen(parts > part, {}, [&] {
        copy(0, task.top + part * WgmmaTiles::partRows, depth, tiles.input(),
             part * tiles.input().size());
      });
    auto [row, column] = tiles.rowsAreColumns
                             ? std::pair(task.firstColumn, depth)
                             : std::pair(depth, task.firstColumn);
    task.forOwnOutput({}, [&](unsigned output) {
      if (isCopied(1 + output))
        copy(1 + output, row, column, tiles.weights(), tiles.weightsOffset());
    });
  });
}

void Producer::emit(const ProductTask &task, Expr firstTile, Expr steps,
                    Expr warp) {
  if (!tiles.computed)
    return forLoop(b, 0, steps, 1, {}, [&](Expr step) {
      tiles.ring.waitUntilFree(firstTile + step);
      copyTile(task, firstTile + step, step);
    });

  // Each round asks for the bytes of one tile, and converts those of the one
  // before.
  const ComputedFactors &computed = *tiles.computed;
  auto stagingOf = [&](Expr step) {
    return (firstTile + step) % 2 * computed.getStagingBytes() +
           tiles.stagingOffset();
  };
  ComputedFactors::Held next = computed.holdNothing(b);
  forLoop(b, 0, steps + 1, 1, next, [&](Expr round) {
    ComputedFactors::Held held = next;
    waitForCopies(b, 0);
    syncProducers(b);
    ifThen(round < steps, next,
           [&] { computed.request(task, round, stagingOf(round), next); });
    commitCopies(b);
    ifThen(round > 0, {}, [&] {
      Expr step = round - 1, tile = firstTile + step;
      tiles.ring.waitUntilFree(tile);
      ifThen(equal(warp, 0), {}, [&] { copyTile(task, tile, step); });
      Type type = getElementTypeOrSelf(op.getInput());
      Expr stage = tiles.ring.offsetOf(tile);
      computed.convert(task, step, stagingOf(step), held,
                       {tiles.input(), stage, type},
                       {tiles.weights(), stage + tiles.weightsOffset(), type});
      tiles.ring.handOver(tile);
    });
  });
}

/// A tile of two parts reads the weights half as often, but may leave
/// multiprocessors idle.
static Expr chooseTileRows(ProductOp op, const WgmmaTiles &tiles,
                           const ProductRows &rows, Expr multiprocessors) {
  Expr low = multiprocessors.like(WgmmaTiles::partRows),
       high = low * tiles.parts;
  auto countWaves = [&](Expr tileRows) {
    return ceilDiv(
        ProductGrid(op, rows, tileRows, fitHeads(op, tiles.columns)).tasks(),
        multiprocessors);
  };
  Expr costOfLow = countWaves(low) * 4;
  return select(countWaves(high) * 7 <= costOfLow, high, low);
}

void launchWgmmaProduct(KernelBuilder &kernel, ProductOp op, const Chip &chip) {
  Builder &b = kernel.b;
  WgmmaTiles tiles(op, chip);
  Producer producer(b, op, tiles);
  Expr multiprocessors(b, ThreadsOp::create(b, b.getIndexType()));
  ProductGrid grid(op, producer.rows,
                   chooseTileRows(op, tiles, producer.rows, multiprocessors),
                   fitHeads(op, tiles.columns));
  Expr steps =
      ceilDiv(Strided(b, op.getInput()).sizes.back(), tiles.depth()).toI32();
  TaskQueue queue(grid.tasks(), /*isPersistent=*/true, /*areEven=*/true);
  kernel.beginLaunch(queue.getBlocks(), 3 * warpgroupSize, tiles.sharedBytes());

  Expr thread = threadIndex(b);
  ifThen(equal(thread, 0), {}, [&] {
    tiles.ring.init(b, WgmmaTiles::consumerWarps, tiles.computed ? 5 : 1);
    NVVM::FenceMbarrierInitOp::create(b);
  });
  syncBlock(b);

  auto forEachTask = [&](function_ref<void(const ProductTask &, Expr)> body) {
    Expr firstTile = steps.like(0);
    queue.forEach(tiles.ring, {}, firstTile, [&](Expr task) {
      body(grid.locate(task), firstTile);
      firstTile = firstTile + steps;
    });
  };
  Expr warp = uniform(thread / warpSize);
  ifThen(
      warp < 4, {},
      [&] {
        NVVM::SetMaxRegisterOp::create(b, tiles.computed ? 56 : 40,
                                       NVVM::SetMaxRegisterAction::decrease);
        ifThen(warp < (tiles.computed ? 4 : 1), {}, [&] {
          forEachTask([&](const ProductTask &task, Expr firstTile) {
            producer.emit(task, firstTile, steps, warp);
          });
        });
      },
      [&] {
        NVVM::SetMaxRegisterOp::create(b, tiles.computed ? 224 : 232,
                                       NVVM::SetMaxRegisterAction::increase);
        forEachTask([&](const ProductTask &task, Expr firstTile) {
          consumeProduct(op, tiles, task, firstTile, steps, warp - 4);
        });
      });
}

} // namespace attn::nvgpu
