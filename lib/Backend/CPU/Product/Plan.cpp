#include "lib/Backend/CPU/Product/Plan.h"

#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {
namespace {

/// A panel of this many words stays in the second-level cache.
constexpr int64_t mostPanelWords = 64 * 1024;
/// Bounds on a worker's copy of the input.
constexpr int64_t mostBlockRows = 512, mostBlockWords = 1 << 20;
/// Fewer rows would not pay for packing or loading a panel.
constexpr int64_t leastBlockRows = 32;
/// Up to these numbers of rows, memory is the bound and packing only adds to
/// it.
constexpr int64_t mostRowsAlong = 4, mostRowsAcross = 16;
/// Rows of `[k, n]` weights stream well in runs of this many columns.
constexpr int64_t longRun = 1024;
/// Multiply-adds that are worth a thread, and worth a spare task for balance.
constexpr int64_t workOfThread = 1 << 19, workOfSpareTask = 1 << 26;

Expr sizeOf(Builder &b, Extent extent) {
  return {b, b.createOrFold<memref::DimOp>(extent.tensor, extent.dimension)};
}

Expr productOf(Builder &b, ArrayRef<Expr> sizes) {
  Expr product = indexConstant(b, 1);
  for (Expr size : sizes)
    product = product * size;
  return product;
}

MicroKernel chooseKernel(ProductOp op, const Simd &simd) {
  Type element = getElementTypeOrSelf(op.getInput());
  if (element != getElementTypeOrSelf(op.getWeights()[0]))
    return MicroKernel::widening(simd, Float32Type::get(op.getContext()));
  // The weights were packed for tiles, whether or not the system grants them.
  if (op.getPacked() && simd.hasTilesFor(element) && !simd.mayUseTiles)
    return MicroKernel::widening(simd, element);
  return MicroKernel::choose(simd, element);
}

} // namespace

PanelShape::PanelShape(ProductOp op, const Simd &simd)
    : kernel(chooseKernel(op, simd)), format(kernel.format),
      rows(simd.hasFma && !kernel.isMatrixUnit() ? 6 : 4),
      vectors(simd.registers / 8), lanes(simd.lanes),
      tailRows(std::max<int64_t>(kernel.stepRows(), 2)) {
  if (simd.hasTilesFor(format.elementType())) {
    rows = kernel.usesTiles() ? tilesAcrossBlock * tileSide : 8;
    vectors = tilesAcrossBlock;
  }
}

ProductPlan::ProductPlan(Builder &b, ProductOp op, const PanelShape &panel,
                         Expr threads) {
  for (int64_t i : llvm::seq<int64_t>(op.getRank() - 1))
    sizes.push_back(sizeOf(b, {op.getOutputs()[0], i}));
  bool hasGroups =
      !op.getPacked() && Extent(op.getWeights()[0], 0).type().getRank() > 2;
  Expr groups =
      productOf(b, ArrayRef(sizes).drop_back(hasGroups ? 1 : sizes.size()));
  rowsOfGroup = hasGroups ? sizes.back() : productOf(b, sizes);

  words = ceilDiv(sizeOf(b, {op.getInput(), -1}), panel.format.elements());
  // Even an empty sum has one block, in which its zeros are stored.
  depthBlocks = max(
      ceilDiv(words, std::min<int64_t>(mostPanelWords / panel.columns(), 1024)),
      1);
  blockWords = roundUp(ceilDiv(words, depthBlocks), panel.lanes);

  Exprs widths;
  Expr columns = indexConstant(b, 0);
  int64_t strip = panel.columns();
  for (auto [i, output] : llvm::enumerate(op.getOutputs())) {
    widths.push_back(sizeOf(b, {output, -1}));
    columns = columns + widths.back();
    strip = std::lcm(strip, std::max<int64_t>(op.getHeadWidth(i), 1));
  }

  // Few rows cost as much as a whole tile, since the weights come from memory.
  int64_t leastRows = std::min<int64_t>(2 * panel.rows, 12);
  Expr work = min(groups * max(rowsOfGroup, leastRows) * columns, 1 << 30);
  work = work * words;
  threads = clamp(work / workOfThread, 1, threads);
  Expr wanted = threads * clamp(work / threads / workOfSpareTask, 1, 4);
  wanted = select(equal(threads, 1), 1, wanted);

  bool packsSooner = op.getTransposeWeights() || panel.kernel.isMatrixUnit();
  readsInPlace = op.getPacked() ? constant(b, b.getI1Type(), 0)
                                : rowsOfGroup <= (packsSooner ? mostRowsAlong
                                                              : mostRowsAcross);
  stripColumns = indexConstant(b, strip);
  if (!op.getPacked() && !op.getTransposeWeights()) {
    Expr run = min(columns / (wanted * std::ssize(widths)), longRun);
    stripColumns = select(readsInPlace, max(run / strip, 1) * strip, strip);
  }
  firstStrips = {indexConstant(b, 0)};
  for (Expr width : widths)
    firstStrips.push_back(firstStrips.back() + ceilDiv(width, stripColumns));
  Expr unitsOfBlock = groups * firstStrips.back();

  // Blocks are as large as fit, unless that leaves too few units to share out.
  Expr fitting =
      clamp(mostBlockWords / (words + strip), panel.rows, mostBlockRows);
  Expr forBalance = ceilDiv((threads - 1) * 4, max(unitsOfBlock, 1));
  rowBlocks = min(forBalance, rowsOfGroup / leastBlockRows);
  rowBlocks = max(max(rowBlocks, ceilDiv(rowsOfGroup, fitting)), 1);
  blockRows = roundUp(max(ceilDiv(rowsOfGroup, rowBlocks), 1), panel.rows);
  rowBlocks = ceilDiv(rowsOfGroup, blockRows);
  units = unitsOfBlock * rowBlocks;
  tasks = min(wanted, units);
}

} // namespace attn::cpu
