// The loops over the depth of a product on Hopper.

#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Product/WgmmaProduct.h"
#include "lib/Backend/NVGPU/Wgmma.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// The scales of a thread's rows and of its columns, at one depth. One of the
/// columns' serves them all if they are alike.
struct Scales {
  Carried carried() { return {rows, columns}; }
  Expr at(int row, int column) const {
    return rows[row] * columns[column % columns.size()];
  }

  Exprs rows, columns;
};

struct Consumer {
  void emit();
  void startTile(MutableArrayRef<Fragment> sums, Expr step, Type left,
                 Type right);
  void release(Expr step) {
    tiles.ring.empty(firstTile + step).arriveIf(equal(lane, 0));
  }
  void multiply(MutableArrayRef<Fragment> sums);
  void multiplyBytes(Fragment &sums, unsigned output);
  Exprs scaleColumns(unsigned output, Expr depth);
  void write(MutableArrayRef<Fragment> sums);

  ProductOp op;
  const WgmmaTiles &tiles;
  const ProductTask &task;
  Expr firstTile, steps, warp;
  Builder &b = warp.builder();
  Expr lane = unhoistable(threadIndex(b)) % warpSize;
};

} // namespace

void Consumer::startTile(MutableArrayRef<Fragment> sums, Expr step, Type left,
                         Type right) {
  constexpr int groupBytes = 64 * SwizzledLayout::panelBytes, products = 4;
  bool areBytes = !tiles.bytes.empty();
  tiles.ring.waitUntilFull(firstTile + step);
  Expr stage = tiles.ring.offsetOf(firstTile + step);
  Descriptor weights(stage + tiles.weightsOffset(), tiles.weights());
  NVVM::WgmmaFenceAlignedOp::create(b);
  for (int k = 0; k < products; ++k)
    for (auto [i, part] : llvm::enumerate(sums)) {
      Descriptor input(stage + (warp / 4 + 2 * i) * groupBytes, tiles.input());
      Value rows = input.atColumns(k);
      addProduct(part, left, rows,
                 tiles.rowsAreColumns ? weights.atColumns(k)
                                      : weights.atRows(k),
                 /*rhsRowsAreK=*/!tiles.rowsAreColumns,
                 /*fromZero=*/areBytes && k == 0, right);
    }
  NVVM::WgmmaGroupSyncAlignedOp::create(b);
}

/// A tile's products start before those of the one before have ended.
void Consumer::multiply(MutableArrayRef<Fragment> sums) {
  forLoop(b, 0, steps, 1, sums, [&](Expr step) {
    startTile(sums, step, getElementTypeOrSelf(op.getInput()), {});
    waitForProducts(sums, b, /*pending=*/1);
    Expr releases = equal(lane, 0);
    tiles.ring.empty(firstTile + step - 1).arriveIf(releases & (step > 0));
  });
  waitForProducts(sums, b, /*pending=*/0);
  ifThen(steps > 0, {}, [&] { release(steps - 1); });
}

Exprs Consumer::scaleColumns(unsigned output, Expr depth) {
  const ScaledBytes &weights = tiles.bytes[1 + output];
  Exprs point = task.pointInWeights(op, output, task.firstColumn, depth);
  unsigned axis = point.size() - 2;
  if (weights.findPeriod(axis) == 0 ||
      (weights.isConstantIn(axis, tiles.columns) &&
       fitHeads(op, tiles.columns)[output] == tiles.columns))
    return {weights.scaleAt(point)};
  Exprs scales;
  Expr origin = FragmentLayout::originOf(unhoistable(lane)).column;
  for (int i = 0; i < FragmentLayout::forMatrix(0, tiles.columns).columns;
       ++i) {
    Expr column = origin + FragmentLayout::columnOffset(i);
    point[axis] = task.firstColumn + min(column, task.columns - 1);
    scales.push_back(weights.scaleAt(point));
  }
  return scales;
}

/// Tensor cores keep few bits of a sum of fp8 products, so each tile starts
/// from zero and is added outside them, times its scales.
void Consumer::multiplyBytes(Fragment &sums, unsigned output) {
  const ScaledBytes &input = tiles.bytes.front(),
                    &weights = tiles.bytes[1 + output];
  bool columnsChange =
      weights.findPeriod(shapeOf(op.getWeights()[output]).size() - 1) != 0;
  SmallVector<Exprs, 2> points;
  for (Expr row : rowsOfThread(warp * 16, 16, lane))
    points.push_back(task.pointInInput(op, row, lane.like(0)));
  auto fetchScales = [&](Expr step) {
    Expr depth = step * tiles.depth();
    Scales scales;
    for (Exprs point : points) {
      point.back() = depth;
      scales.rows.push_back(input.scaleAt(point));
    }
    scales.columns =
        columnsChange ? scaleColumns(output, depth) : Exprs{f32Constant(b, 1)};
    return scales;
  };

  ifThen(steps > 0, sums, [&] {
    Scales scales = fetchScales(steps.like(0));
    forLoop(b, 0, steps, 1, {sums, scales}, [&](Expr step) {
      Fragment tile(b, 16, tiles.columns);
      startTile(tile, step, input.getType(), weights.getType());
      waitForProducts(tile, b, /*pending=*/0);
      release(step);
      sums.map([&](Expr sum, int row, int column) {
        return fma(tile.at(row, column), scales.at(row, column), sum);
      });
      // These arrive while the next tile is multiplied.
      scales.carried().rebind(
          fetchScales(min(step + 1, steps - 1)).carried().values());
    });
    if (columnsChange)
      return;
    Exprs last = scaleColumns(output, steps.like(0));
    sums.map([&](Expr sum, int, int column) {
      return sum * last[column % last.size()];
    });
  });
}

/// Eight rows at a time pass through the warp's own shared memory.
void Consumer::write(MutableArrayRef<Fragment> sums) {
  const SumsLayout &layout = tiles.sums;
  auto topOf = [&](Expr piece) {
    Expr top = piece / 2 * WgmmaTiles::partRows;
    top = top + warp * 16;
    return top + piece % 2 * layout.rows;
  };
  Expr ownRow = topOf(lane / layout.rows);
  RowPlace place = RowPlace::inOutput(op, task, ownRow + lane % layout.rows);
  Expr start = warp * layout.size() + tiles.sumsOffset();
  int pieces = 2 * tiles.parts;
  // The count is hidden from LLVM, which would copy the epilogue for each
  // piece.
  forLoop(b, 0, uniform(lane.like(pieces)), 1, {}, [&](Expr piece) {
    ifThen(topOf(piece) < task.rows, {}, [&] {
      for (auto [i, part] : llvm::enumerate(sums))
        ifThen(equal(piece / 2, i), {}, [&] {
          ifThen(
              equal(piece % 2, 0), {},
              [&] { layout.storeRow(part, 0, start, lane); },
              [&] { layout.storeRow(part, 1, start, lane); });
        });
      ifThen(equal(lane / layout.rows, piece), {}, [&] {
        place.store(sharedPointer(start + layout.placeOf(lane % layout.rows)));
      });
      syncWarp(b);
      OutputWriter{op, task, layout, start}.write(unhoistable(lane), warpSize);
      syncWarp(b);
    });
  });
}

void Consumer::emit() {
  SmallVector<Fragment, 2> sums(tiles.parts, Fragment(b, 16, tiles.columns));
  if (!tiles.bytes.empty())
    task.forOwnOutput(
        sums, [&](unsigned output) { multiplyBytes(sums.front(), output); });
  else if (tiles.parts == 1)
    multiply(sums);
  else
    ifThen(
        task.rows > WgmmaTiles::partRows, sums, [&] { multiply(sums); },
        [&] { multiply(sums.front()); });
  write(sums);
}

void consumeProduct(ProductOp op, const WgmmaTiles &tiles,
                    const ProductTask &task, Expr firstTile, Expr steps,
                    Expr warp) {
  Consumer{op, tiles, task, firstTile, steps, warp}.emit();
}

} // namespace attn::nvgpu
