// A block multiplies a tile of the input's rows by a tile of one weight's
// columns on mma.sync, 128 bytes of depth at a time.

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Product/ComputedFactors.h"
#include "lib/Backend/NVGPU/Product/ProductKernels.h"
#include "lib/Backend/NVGPU/Product/WriteOutput.h"
#include "lib/Backend/NVGPU/SharedTile.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

constexpr int warps = 4, threads = warps * warpSize, warpColumns = 64;

/// The sizes of a block's tiles, and their places in shared memory: the offsets
/// of the input's rows, the stages, and the stored bytes of computed factors.
/// The sums overwrite all that at the end.
struct Tiles {
  Tiles(ProductOp op, const Chip &chip, bool isFew);

  /// In elements.
  int depth() const { return SwizzledLayout::panelBytes / elementBytes; }
  SwizzledLayout input() const { return {rows, SwizzledLayout::panelBytes}; }
  SwizzledLayout weights() const {
    return rowsAreColumns ? SwizzledLayout{columns, SwizzledLayout::panelBytes}
                          : SwizzledLayout{depth(), columns * elementBytes};
  }
  SumsLayout sums() const { return {rows, columns, slices, rank}; }
  int stageBytes() const { return input().size() + weights().size(); }
  int start() const {
    return llvm::alignTo(rows * sizeof(int64_t),
                         SwizzledLayout::period * SwizzledLayout::panelBytes);
  }
  int stagingOffset() const { return start() + stages * stageBytes(); }
  int sharedBytes() const {
    return std::max(stagingOffset() +
                        (computed ? computed->getStagingBytes() : 0),
                    sums().size());
  }
  static Expr placeOf(Expr row) { return sharedPointer(row * sizeof(int64_t)); }

  int elementBytes, rank;
  /// The weights are `[n, k]`.
  bool rowsAreColumns;
  int columns, warpRows, rows, stages;
  /// With few rows each warp takes all of the tile, and a slice of the depth.
  int slices;
  std::optional<ComputedFactors> computed;
};

Tiles::Tiles(ProductOp op, const Chip &chip, bool isFew)
    : elementBytes(getElementTypeOrSelf(op.getInput()).isF32() ? 4 : 2),
      rank(static_cast<int>(op.getRank())),
      rowsAreColumns(op.getTransposeWeights()),
      columns(widenToHeads(op, isFew ? warpColumns : 2 * warpColumns)),
      warpRows(isFew ? 16 : 128 / elementBytes),
      rows(isFew ? warpRows : warpRows * warps * warpColumns / columns),
      slices(isFew ? warps : 1) {
  // Two blocks fit a multiprocessor of the larger chips.
  int budget = std::min<int>(chip.sharedBytes, 110 << 10);
  stages = std::clamp((budget - start()) / stageBytes(), 2, isFew ? 8 : 4);
  if (!op.hasLoads())
    return;
  stages = 2;
  computed.emplace(op, rows, columns, depth(),
                   static_cast<int>(chip.sharedBytes) - stagingOffset());
}

class ProductBlock {
public:
  ProductBlock(Builder &b, ProductOp op, const Tiles &tiles,
               const ProductTask &task);

  void emit();

private:
  SharedTile inputTile(Expr step) const;
  SharedTile weightTile(Expr step) const;
  void copyInput(Expr step);
  void copyWeights(Expr step);
  void multiplyTiles(Fragment &sums, Expr step);
  void shareSums(Fragment &sums);

  Builder &b;
  ProductOp op;
  const Tiles &tiles;
  const ProductTask &task;
  Type type;
  Expr depth, weights, weightStride;
  // The thread, and where its warp works in the tile.
  Expr thread, lane, slice, warpRow, warpColumn;
};

ProductBlock::ProductBlock(Builder &b, ProductOp op, const Tiles &tiles,
                           const ProductTask &task)
    : b(b), op(op), tiles(tiles), task(task),
      type(getElementTypeOrSelf(op.getInput())),
      depth(Strided(b, op.getInput()).sizes.back().toI32()),
      thread(threadIndex(b)), lane(thread % warpSize) {
  Strided matrix = Strided::choose(op.getWeights(), task.which);
  Expr offset =
      matrix.offsetOf(task.batchIn(matrix, task.coordinatesOf(thread.like(0))));
  weightStride = matrix.rowStride() * tiles.elementBytes;
  Expr columnStride =
      tiles.rowsAreColumns ? atRows(matrix.strides) : atColumns(matrix.strides);
  weights =
      globalPointer(matrix, offset + task.firstColumn.toIndex() * columnStride);

  Expr warp = thread / warpSize;
  slice = warp % tiles.slices;
  warp = tiles.slices > 1 ? warp.like(0) : warp;
  warpRow = warp / (tiles.columns / warpColumns) * tiles.warpRows;
  warpColumn = warp % (tiles.columns / warpColumns) * warpColumns;
}

void ProductBlock::emit() {
  ifThen(thread < tiles.rows, {}, [&] {
    Exprs point = task.pointInInput(op, thread, thread.like(0));
    store(tiles.placeOf(thread),
          Strided(b, op.getInput()).offsetOf(point).toI64());
  });
  syncBlock(b);
  Expr steps = ceilDiv(depth, tiles.depth()),
       staging = steps.like(tiles.stagingOffset());
  ComputedFactors::Held held;
  if (tiles.computed)
    held = tiles.computed->holdNothing(b);
  auto prefetch = [&](Expr step) {
    ifThen(step < steps, held, [&] {
      copyInput(step);
      ifThen(task.hasStoredWeights(op), {}, [&] { copyWeights(step); });
      if (tiles.computed)
        tiles.computed->request(task, step, staging, held);
    });
    commitCopies(b);
  };
  forLoop(b, steps.like(0), tiles.stages - 1, 1, held, prefetch);

  Fragment sums(b, tiles.warpRows,
                tiles.slices > 1 ? tiles.columns : warpColumns);
  forLoop(b, 0, steps, 1, {sums, held}, [&](Expr step) {
    waitForCopies(b, tiles.stages - 2);
    syncBlock(b);
    if (tiles.computed) {
      tiles.computed->convert(task, step, staging, held, inputTile(step),
                              weightTile(step));
      syncBlock(b);
    }
    prefetch(step + (tiles.stages - 1));
    multiplyTiles(sums, step);
  });

  shareSums(sums);
  OutputWriter{op, task, tiles.sums(), thread.like(0)}.write(thread, threads);
}

SharedTile ProductBlock::inputTile(Expr step) const {
  return {tiles.input(),
          step % tiles.stages * tiles.stageBytes() + tiles.start(), type};
}

SharedTile ProductBlock::weightTile(Expr step) const {
  return {tiles.weights(), inputTile(step).offset + tiles.input().size(), type};
}

/// What lies past the depth arrives as zeros, on both sides.
void ProductBlock::copyInput(Expr step) {
  if (op.getLoad(0))
    return;
  Strided input(b, op.getInput());
  Expr first = step * tiles.depth(), left = min(depth - first, tiles.depth());
  // A load from shared memory between two copies would wait for the first.
  Exprs offsets;
  for (Expr row : SharedTile::rowsCopiedBy(thread, threads, tiles.rows))
    offsets.push_back(load(tiles.placeOf(row), b.getI64Type()));
  auto inputRow = [&, next = offsets.begin()](Expr) mutable {
    return advance(globalPointer(input, *next++),
                   first.toI64() * tiles.elementBytes);
  };
  inputTile(step).copyAsync(threads, inputRow, nullptr,
                            left * tiles.elementBytes);
}

void ProductBlock::copyWeights(Expr step) {
  Expr first = step * tiles.depth(), left = min(depth - first, tiles.depth());
  auto weightRow = [&](Expr row) {
    return advance(weights, (row.toIndex() * weightStride).toI64());
  };
  if (tiles.rowsAreColumns)
    weightTile(step).copyAsync(
        threads,
        [&](Expr row) {
          return advance(weightRow(min(row, task.columns - 1)),
                         first.toI64() * tiles.elementBytes);
        },
        nullptr, left * tiles.elementBytes);
  else
    weightTile(step).copyAsync(
        threads,
        [&](Expr row) { return weightRow(first + min(row, left - 1)); },
        [&](Expr row) { return row < left; },
        task.columns * tiles.elementBytes);
}

void ProductBlock::multiplyTiles(Fragment &sums, Expr step) {
  SharedTile lhs = inputTile(step), rhs = weightTile(step);
  lhs = lhs.fromRow(warpRow);
  rhs = tiles.rowsAreColumns ? rhs.fromRow(warpColumn)
                             : rhs.fromPanel(warpColumn / tiles.depth());
  WarpProducts products(lane, /*tf32=*/false);
  auto addStep = [&](Expr k) {
    products.addSharedStep(sums, lhs, rhs, tiles.rowsAreColumns, k);
  };
  // Unrolled, the many independent products of f32 make ptxas spill.
  if (type.isF32() && tiles.slices == 1)
    return forLoop(b, step.like(0), lhs.steps(), 1, sums, addStep);
  for (int k = 0; k < lhs.steps(); k += tiles.slices)
    addStep(slice + k);
}

void ProductBlock::shareSums(Fragment &sums) {
  syncBlock(b);
  SumsLayout layout = tiles.sums();
  Expr corner = layout.sumAt(slice * tiles.rows + warpRow, warpColumn);
  for (int row = 0; row < sums.layout.rows; ++row)
    layout.storeRow(sums, row,
                    corner + FragmentLayout::rowOffset(row) * layout.pitch(),
                    lane);
  ifThen(thread < tiles.rows, {}, [&] {
    RowPlace::inOutput(op, task, thread)
        .store(sharedPointer(layout.placeOf(thread)));
  });
  syncBlock(b);
}

} // namespace

void launchMmaProduct(KernelBuilder &kernel, ProductOp op, const Chip &chip,
                      bool isFew) {
  Builder &b = kernel.b;
  Tiles tiles(op, chip, isFew);
  ProductRows rows(b, op);
  ProductGrid grid(op, rows, indexConstant(b, tiles.rows),
                   fitHeads(op, tiles.columns));
  kernel.beginLaunch(grid.tasks(), threads, tiles.sharedBytes());
  ProductTask task = grid.locate(blockIndex(b));
  ProductBlock(b, op, tiles, task).emit();
}

} // namespace attn::nvgpu
