// A block multiplies a tile of the input's rows by a tile of one weight's
// columns, 128 bytes of depth at a time. It leaves the sums in shared memory.

#include "dialect/ProductOps.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Kernels.h"
#include "lib/Backend/NVGPU/Product/WriteOutput.h"
#include "lib/Backend/NVGPU/SharedTile.h"
#include "lib/Backend/NVGPU/Wgmma.h"
#include "lib/Backend/Shared/Products.h"
#include "lib/Emit/Tasks.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

constexpr int threads = ProductTiles::threads,
              warpColumns = ProductTiles::warpColumns;
/// Up to this many rows, reading the weights takes longer than the arithmetic.
constexpr int fewRows = 64;

/// How the outputs are cut into tiles. The rows of a whole batch form one
/// matrix, unless the weights have a batch too.
struct ProductGrid {
  ProductGrid(Builder &b, ProductOp op);

  Exprs rowCounts;
  Expr matrices, rows;
};

ProductGrid::ProductGrid(Builder &b, ProductOp op)
    : rowCounts(countRows(b, op)), matrices(indexConstant(b, 1)) {
  rows = product(rowCounts);
  if (cast<ShapedType>(op.getWeights()[0].getType()).getRank() > 2) {
    matrices = product(ArrayRef(rowCounts).drop_back());
    rows = rowCounts.back();
  }
}

class ProductBlock {
public:
  /// Emits the host's count of the tasks.
  ProductBlock(Builder &b, ProductOp op, const ProductGrid &grid,
               const ProductTiles &tiles);

  Expr tasks() const {
    return grid.matrices * rowTiles * columnTileEnds.back();
  }
  void emit(Expr task);

private:
  int64_t columnsOf(unsigned output) {
    return tiles.columnsFor(op.getHeadWidth(output));
  }
  void locate(Expr task);
  Expr locateRow(unsigned output, ArrayRef<Expr> row);
  void fillRowTable();
  SharedTile inputTile(Expr step) const;
  SharedTile weightTile(Expr step) const;
  void copyTiles(Expr step);
  void multiplyTiles(Fragment &sums, Expr step);
  void startTiles(MutableArrayRef<Fragment> sums, Expr step);
  void shareSums(MutableArrayRef<Fragment> sums);

  Builder &b;
  ProductOp op;
  const ProductGrid &grid;
  const ProductTiles &tiles;
  Type type;
  Expr rowTiles;
  /// Column tiles are numbered through all the outputs.
  Exprs columnTileEnds;

  // The task. `firstRow` counts through the batch.
  Expr which, firstRow, rows, firstColumn, columns, depth;
  Expr weights, weightStride;
  // The thread, and where its warp works in the tile.
  Expr thread, lane, slice, warpRow, warpColumn;
};

ProductBlock::ProductBlock(Builder &b, ProductOp op, const ProductGrid &grid,
                           const ProductTiles &tiles)
    : b(b), op(op), grid(grid), tiles(tiles),
      type(getElementTypeOrSelf(op.getInput())),
      rowTiles(ceilDiv(grid.rows, tiles.rows)) {
  Expr end = indexConstant(b, 0);
  for (unsigned i : llvm::seq(op.getOutputs().size())) {
    end = end + ceilDiv(countColumns(b, op, i), columnsOf(i));
    columnTileEnds.push_back(end);
  }
}

void ProductBlock::emit(Expr task) {
  locate(task.toI32());
  fillRowTable();
  Expr steps = ceilDiv(depth, tiles.depth());
  auto prefetch = [&](Expr step) {
    ifThen(step < steps, {}, [&] { copyTiles(step); });
    commitCopies(b);
  };
  forLoop(b, steps.like(0), tiles.stages - 1, 1, {}, prefetch);

  SmallVector<Fragment, 2> sums;
  if (tiles.usesWgmma)
    sums.assign(tiles.rows / 64, Fragment(b, 16, tiles.columns));
  else
    sums.emplace_back(b, tiles.warpRows,
                      tiles.slices > 1 ? tiles.columns : warpColumns);
  forLoop(b, 0, steps, 1, sums, [&](Expr step) {
    waitForCopies(b, tiles.stages - 2);
    if (tiles.usesWgmma)
      fenceAsyncProxy(b);
    syncBlock(b);
    if (tiles.usesWgmma)
      startTiles(sums, step);
    prefetch(step + (tiles.stages - 1));
    if (tiles.usesWgmma)
      waitForProducts(sums, b, /*pending=*/0);
    else
      multiplyTiles(sums.front(), step);
  });

  shareSums(sums);
  for (unsigned output : llvm::seq(op.getOutputs().size()))
    ifThen(equal(which, output), {}, [&] {
      OutputWriter{b, op, output, tiles, thread, rows, firstColumn, columns}
          .write();
    });
}

void ProductBlock::locate(Expr task) {
  // A band of rows meets all the columns while it is in L2.
  constexpr int bandTiles = 16;
  Expr down = rowTiles.toI32(), across = columnTileEnds.back().toI32();
  Exprs at = delinearize(task, {task, down * across});
  Expr band = at[1] / (across * bandTiles) * bandTiles;
  Exprs inBand =
      delinearize(at[1] - band * across, {across, min(down - band, bandTiles)});
  Expr top = (band + inBand[1]).toIndex() * tiles.rows;
  firstRow = at[0].toIndex() * grid.rows + top;
  rows = min(grid.rows - top, tiles.rows).toI32();

  Expr tile = inBand[0];
  which = tile.like(0);
  columns = tile.like(columnsOf(0));
  firstColumn = tile * columns;
  for (unsigned output = 1; output < columnTileEnds.size(); ++output) {
    Expr local = tile - columnTileEnds[output - 1].toI32();
    which = select(local >= 0, output, which);
    columns = select(local >= 0, columnsOf(output), columns);
    firstColumn = select(local >= 0, local * columns, firstColumn);
  }

  Strided matrix = Strided::choose(op.getWeights(), which);
  auto alongOutput = [&](ArrayRef<Expr> axes) {
    return tiles.rowsAreColumns ? atRows(axes) : atColumns(axes);
  };
  Expr width = alongOutput(matrix.sizes).toI32();
  columns = min(columns, width - firstColumn);
  depth = Strided(b, op.getInput()).sizes.back().toI32();
  Expr offset = matrix.matrixOffset(grid.rowCounts,
                                    delinearize(firstRow, grid.rowCounts));
  weightStride = matrix.rowStride() * tiles.elementBytes;
  Expr columnStride = alongOutput(matrix.strides);
  weights =
      globalPointer(matrix, offset + firstColumn.toIndex() * columnStride);

  thread = threadIndex(b);
  lane = thread % warpSize;
  Expr warp = thread / warpSize;
  slice = warp % tiles.slices;
  warp = tiles.slices > 1 ? warp.like(0) : warp;
  warpRow = warp / (tiles.columns / warpColumns) * tiles.warpRows;
  warpColumn = warp % (tiles.columns / warpColumns) * warpColumns;
  if (tiles.usesWgmma) {
    warpRow = warp * 16;
    warpColumn = warp.like(0);
  }
}

Expr ProductBlock::locateRow(unsigned output, ArrayRef<Expr> row) {
  Strided memory(b, op.getOutputs()[output]);
  if (!op.isCache(output))
    return memory.offsetOf(row);
  CacheRow place(op, memory, row);
  return select(place.isInside, place.offset, ProductTiles::nowhere);
}

/// Finding a row takes divisions, so one thread does it for all. Rows past the
/// end repeat the last one.
void ProductBlock::fillRowTable() {
  ifThen(thread < tiles.rows, {}, [&] {
    Strided input(b, op.getInput());
    Exprs at =
        delinearize(firstRow + min(thread, rows - 1).toIndex(), grid.rowCounts);
    Expr offset =
        input.matrixOffset(grid.rowCounts, at) + at.back() * input.rowStride();
    store(tiles.tableField(thread, ProductTiles::inputField), offset.toI64());
    for (unsigned i : llvm::seq(op.getOutputs().size()))
      offset = select(equal(which, i), locateRow(i, at), offset);
    store(tiles.tableField(thread, ProductTiles::outputField), offset.toI64());
    // The padding is written too, as LLVM widens three loads to one of four.
    at.resize(llvm::alignTo(at.size(), 2), at.back());
    for (auto [i, coordinate] : llvm::enumerate(at))
      store(tiles.tableField(thread, ProductTiles::coordinatesField + 4 * i),
            coordinate.toI32());
  });
  syncBlock(b);
}

SharedTile ProductBlock::inputTile(Expr step) const {
  return {tiles.input(),
          step % tiles.stages * tiles.stageBytes() + tiles.start(), type};
}

SharedTile ProductBlock::weightTile(Expr step) const {
  return {tiles.weights(), inputTile(step).offset + tiles.input().size(), type};
}

/// What lies past the depth arrives as zeros, on both sides.
void ProductBlock::copyTiles(Expr step) {
  Strided input(b, op.getInput());
  Expr first = step * tiles.depth(), left = min(depth - first, tiles.depth());
  Expr bytes = left * tiles.elementBytes;
  auto atDepth = [&](Expr pointer) {
    return advance(pointer, first.toI64() * tiles.elementBytes);
  };
  auto weightRow = [&](Expr row) {
    return advance(weights, (row.toIndex() * weightStride).toI64());
  };

  // A load from shared memory between two copies would wait for the first.
  Exprs offsets;
  for (Expr row : SharedTile::rowsCopiedBy(thread, threads, tiles.rows))
    offsets.push_back(
        load(tiles.tableField(row, ProductTiles::inputField), b.getI64Type()));
  auto inputRow = [&, next = offsets.begin()](Expr) mutable {
    return atDepth(globalPointer(input, *next++));
  };
  inputTile(step).copyAsync(threads, inputRow, nullptr, bytes);
  if (tiles.rowsAreColumns)
    weightTile(step).copyAsync(
        threads,
        [&](Expr row) { return atDepth(weightRow(min(row, columns - 1))); },
        nullptr, bytes);
  else
    weightTile(step).copyAsync(
        threads,
        [&](Expr row) { return weightRow(first + min(row, left - 1)); },
        [&](Expr row) { return row < left; }, columns * tiles.elementBytes);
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

void ProductBlock::startTiles(MutableArrayRef<Fragment> sums, Expr step) {
  SharedTile lhs = inputTile(step), rhs = weightTile(step);
  Descriptor right(rhs.offset, rhs.layout);
  NVVM::WgmmaFenceAlignedOp::create(b);
  for (int k = 0; k < lhs.steps(); ++k)
    for (auto [i, part] : llvm::enumerate(sums)) {
      Descriptor left(lhs.offset + i * 64 * SwizzledLayout::panelBytes,
                      lhs.layout);
      Value inputs = left.atColumns(k);
      addProduct(part, type, inputs,
                 tiles.rowsAreColumns ? right.atColumns(k) : right.atRows(k),
                 /*rhsRowsAreK=*/!tiles.rowsAreColumns);
    }
  NVVM::WgmmaGroupSyncAlignedOp::create(b);
}

void ProductBlock::shareSums(MutableArrayRef<Fragment> sums) {
  syncBlock(b);
  Position<Expr> origin = FragmentLayout::originOf(lane);
  Expr corner =
      tiles.sumAt(slice, warpRow + origin.row, warpColumn + origin.column);
  for (auto [i, part] : llvm::enumerate(sums))
    for (int row = 0; row < part.layout.rows; ++row)
      for (int column = 0; column < part.layout.columns; column += 2)
        store(advance(corner,
                      (64 * i + FragmentLayout::rowOffset(row)) *
                              tiles.sumsPitch() +
                          FragmentLayout::columnOffset(column) * int64_t{4}),
              {part.at(row, column), part.at(row, column + 1)});
  syncBlock(b);
}

LogicalResult check(ProductOp op) {
  Type type = getElementTypeOrSelf(op.getInput());
  SmallVector<Value> factors(op.getWeights());
  factors.push_back(op.getInput());
  if (op.getPacked() || !llvm::all_of(factors, [&](Value factor) {
        auto buffer = dyn_cast<MemRefType>(factor.getType());
        return buffer && buffer.isLastDimUnitStride() &&
               buffer.getElementType() == type;
      }))
    return op.emitOpError(
        "needs factors of one type, as attn-align-operands gives them");
  if (op.getTransposeInput())
    return op.emitOpError("cannot transpose its input on a GPU");
  for (unsigned output : llvm::seq(op.getOutputs().size()))
    if (!canRotate(op.getHeadWidth(output)))
      return op.emitOpError("has heads that are too wide to rotate on a GPU");
  return success();
}

} // namespace

LogicalResult emitProductKernels(ProductOp op, const Chip &chip,
                                 SymbolTable &kernels) {
  if (failed(check(op)))
    return failure();
  Builder b(op.getLoc(), op);
  ProductGrid grid(b, op);
  // With static sizes, only one of the two is emitted.
  SmallVector<std::tuple<scf::ForallOp, int, StringRef>> loops;
  auto emitLoop = [&](bool isFew) {
    ProductTiles tiles(op, chip, isFew);
    ProductBlock block(b, op, grid, tiles);
    loops.emplace_back(
        forEachTask(block.tasks(), [&](Expr task) { block.emit(task); }),
        tiles.sharedBytes(), isFew ? "product_few" : "product");
  };
  ifThen(
      grid.rows <= fewRows, {}, [&] { emitLoop(true); },
      [&] { emitLoop(false); });
  op.erase();

  for (auto [loop, sharedBytes, kind] : loops) {
    KernelBuilder kernel(loop, kernels);
    kernel.beginLaunch(kernel.tasks, threads, sharedBytes);
    kernel.emitTask(kernel.block());
    kernel.outline(kind, /*usesTensorCores=*/true);
  }
  return success();
}

} // namespace attn::nvgpu
