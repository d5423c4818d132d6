// The frame of a product's kernel on Hopper, and its producer. Blocks are
// persistent.

#include "lib/Backend/NVGPU/Product/WgmmaProduct.h"

#include "dialect/Schedules.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Product/ProductKernels.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/NVGPU/TaskQueue.h"
#include "lib/Backend/NVGPU/Tma.h"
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
  SmallVector<ScaledBytes, 0> all;
  for (unsigned operand : llvm::seq(op.countMatrices())) {
    std::optional<ScaledBytes> bytes = ScaledBytes::match(op, operand);
    if (!bytes ||
        !bytes->isConstantIn(shapeOf(op->getOperand(operand)).size() - 1, side))
      return {};
    all.push_back(*bytes);
  }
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
      parts(bytes.empty() && columns == partRows ? 2 : 1),
      sums{8, columns, 1, static_cast<int>(op.getRank())} {
  constexpr int mostStages = 6;
  int stageBytes = weightsOffset() + weights().size();
  int others = consumerWarps * sums.size();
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

  void emit(const ProductTask &task, Expr firstTile, Expr steps);

  ProductRows rows;

private:
  Strided memoryOf(unsigned operand) {
    return tiles.bytes.empty() ? Strided(b, op->getOperand(operand))
                               : tiles.bytes[operand].getMemory(b);
  }
  void joinRows(Strided &input);

  Builder &b;
  ProductOp op;
  const WgmmaTiles &tiles;
  /// For the input and each weight.
  SmallVector<TensorMap> maps;
};

} // namespace

Producer::Producer(Builder &b, ProductOp op, const WgmmaTiles &tiles)
    : rows(b, op), b(b), op(op), tiles(tiles) {
  for (unsigned operand : llvm::seq(op.countMatrices())) {
    Strided memory = memoryOf(operand);
    if (operand == 0 && shapeOf(op.getWeights()[0]).size() == 2)
      joinRows(memory);
    SwizzledLayout layout = operand == 0 ? tiles.input() : tiles.weights();
    Expr one = i32Constant(b, 1);
    maps.emplace_back(memory, one.like(layout.rows), one);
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

void Producer::emit(const ProductTask &task, Expr firstTile, Expr steps) {
  // Where rows are joined, this is the first row of all.
  Exprs first = delinearize(task.matrix.toIndex() * rows.rows, rows.counts);
  auto batchIn = [&](Value factor) {
    return llvm::map_to_vector<4>(task.batchIn(Strided(b, factor), first),
                                  std::mem_fn(&Expr::toI32));
  };
  Expr parts = ceilDiv(task.rows, WgmmaTiles::partRows);
  task.forOwnOutput({}, [&](unsigned output) {
    Exprs inInput = batchIn(op.getInput()),
          inWeights = batchIn(op.getWeights()[output]);
    forLoop(b, 0, steps, 1, {}, [&](Expr step) {
      Expr tile = firstTile + step, depth = step * tiles.depth();
      tiles.ring.waitUntilFree(tile);
      Expr stage = tiles.ring.offsetOf(tile), isElected = electOne(b);
      MBarrier full = tiles.ring.full(tile);
      full.arriveIf(isElected,
                    parts * tiles.input().size() + tiles.weights().size());
      auto copy = [&](unsigned operand, Exprs corner, Expr row, Expr column,
                      SwizzledLayout layout, int offset) {
        corner.append({row, column});
        maps[operand].copy(corner, layout, stage + offset, full);
      };
      ifThen(isElected, {}, [&] {
        for (int part = 0; part < tiles.parts; ++part)
          ifThen(parts > part, {}, [&] {
            copy(0, inInput, task.top + part * WgmmaTiles::partRows, depth,
                 tiles.input(), part * tiles.input().size());
          });
        auto [row, column] = tiles.rowsAreColumns
                                 ? std::pair(task.firstColumn, depth)
                                 : std::pair(depth, task.firstColumn);
        copy(1 + output, inWeights, row, column, tiles.weights(),
             tiles.weightsOffset());
      });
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
    tiles.ring.init(b, WgmmaTiles::consumerWarps);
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
        NVVM::SetMaxRegisterOp::create(b, 40,
                                       NVVM::SetMaxRegisterAction::decrease);
        ifThen(equal(warp, 0), {}, [&] {
          forEachTask([&](const ProductTask &task, Expr firstTile) {
            producer.emit(task, firstTile, steps);
          });
        });
      },
      [&] {
        NVVM::SetMaxRegisterOp::create(b, 232,
                                       NVVM::SetMaxRegisterAction::increase);
        forEachTask([&](const ProductTask &task, Expr firstTile) {
          consumeProduct(op, tiles, task, firstTile, steps, warp - 4);
        });
      });
}

} // namespace attn::nvgpu
