#include "lib/Backend/CPU/Product/Plan.h"

#include "dialect/Tensors.h"
#include "lib/Backend/CPU/MicroKernel/Amx.h"
#include "lib/Backend/Shared/Products.h"
#include "lib/Emit/Tasks.h"
#include "lib/Emit/WeightStore.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {
namespace {

/// The weights of a run stay in the second-level cache, beside as many that are
/// being prefetched. A single strip may have more.
constexpr int64_t mostRunWords = 24 * 1024, mostStripWords = 2 * mostRunWords;
/// A sum is cut into blocks, so that a tile's rows stay in the first-level
/// cache. Shorter ones would not pay for loading and storing the sums.
constexpr int64_t mostDepth = 768, leastDepth = 256;
/// A wider run saves nothing more in the epilogue.
constexpr int64_t mostRunColumns = 256;
/// From this many rows on, widening packed weights once costs about 1%.
constexpr int64_t leastRowsToWiden = 256;
/// Bounds on a worker's copy of the input.
constexpr int64_t mostBlockRows = 512, mostBlockWords = 1 << 20;
/// Codes are cheap to read again, and threads should not round the same rows.
constexpr int64_t mostByteRows = 48;
/// Fewer rows would not pay for packing or loading a panel.
constexpr int64_t leastBlockRows = 32;
/// Up to these numbers of rows, memory is the bound and packing only adds to
/// it.
constexpr int64_t mostRowsAlong = 4, mostRowsAcross = 16;
/// Up to this many rows, computing a weight for each beats storing it.
constexpr int64_t mostRowsDecoding = 2;
/// What such a run of weights shares, like its scale, is computed once.
constexpr int64_t loadedTogether = 32;
/// Rows of `[k, n]` weights stream well in runs of this many columns.
constexpr int64_t longRun = 1024;
/// Multiply-adds that are worth a thread, and worth a spare task for balance.
constexpr int64_t workOfThread = 1 << 19, workOfSpareTask = 1 << 26;
/// A slab that all CPUs can read holds the widest vector, and the widest panel
/// is whole slabs.
constexpr int64_t widestVector = 16, widestPanel = 64;

MicroKernel chooseKernel(ProductOp op, const Simd &simd) {
  Type element = getElementTypeOrSelf(op.getInput());
  if (element != getElementTypeOrSelf(op.getWeights()[0]) || op.hasLoads())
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
      hasPanels(op.getPacked() && !op.getCodes()),
      decodedStep(op.hasLoads() ? loadedTogether : 0) {
  if (simd.hasTilesFor(format.elementType())) {
    rows = kernel.usesTiles() ? tilesAcrossBlock * tileSide : 8;
    vectors = tilesAcrossBlock;
  }
  if (std::optional<Codes> given = Codes::read(op.getCodesAttr())) {
    codes.emplace(*given, op.getInputIsBytes());
    decodedStep = codes->getChunk();
    multipliesBytes =
        simd.hasBytePairs && (codes->totals.count || op.getMayRoundInput());
  }
  heights = {rows};
  // Weights that are not packed take other paths for a single row.
  int64_t lowest = std::max<int64_t>(kernel.stepRows(), hasPanels ? 1 : 2);
  for (int64_t height = llvm::PowerOf2Ceil(rows) / 2; height >= lowest;
       height /= 2)
    heights.push_back(height);
  Type stored = getElementTypeOrSelf(op.getWeights()[0]);
  widensWeights = stored != format.elementType();
  pairsVectors = widensWeights && stored.isBF16();

  WeightStore *store = WeightStore::of(op.getContext());
  bool isShared = store && store->servesSeveralCpus && !pairsVectors &&
                  format.elements() == 1 && widestPanel % columns() == 0;
  slabColumns = isShared ? widestVector : columns();
  paddedColumns = isShared ? widestPanel : columns();
}

ProductPlan::ProductPlan(Builder &b, ProductOp op, const PanelShape &panel,
                         Expr threads) {
  sizes = countRows(b, op);
  bool hasGroups =
      !op.getPacked() && Extent(op.getWeights()[0], 0).type().getRank() > 2;
  Expr groups =
      hasGroups ? product(ArrayRef(sizes).drop_back()) : indexConstant(b, 1);
  rowsOfGroup = hasGroups ? sizes.back() : product(sizes);

  Expr columns = indexConstant(b, 0);
  stripColumns =
      std::lcm(panel.columns(), panel.codes ? CodeLayout::slabColumns : 1);
  for (auto [i, output] : llvm::enumerate(op.getOutputs())) {
    int64_t head = op.isCache(i) ? atColumns(shapeOf(output))
                                 : std::max<int64_t>(op.getHeadWidth(i), 1);
    widths.push_back(countColumns(b, op, i));
    columns = columns + widths.back();
    stripColumns = std::lcm(stripColumns, head);
  }

  words = ceilDiv(sizeOf(b, op.getDepth()), panel.format.elements());
  // Even an empty sum has one block, in which its zeros are stored.
  int64_t depth =
      std::clamp(mostStripWords / stripColumns, leastDepth, mostDepth);
  depthBlocks = max(ceilDiv(words, depth), 1);
  blockWords = roundUp(ceilDiv(words, depthBlocks),
                       std::max(panel.lanes, panel.decodedStep));

  // Few rows cost as much as a whole tile, since the weights come from memory.
  int64_t leastRows = std::min<int64_t>(2 * panel.rows, 12);
  Expr work = min(groups * max(rowsOfGroup, leastRows) * columns, 1 << 30);
  work = work * words;
  threads = clamp(work / workOfThread, 1, threads);
  Expr wanted = threads * clamp(work / threads / workOfSpareTask, 1, 4);
  wanted = select(equal(threads, 1), 1, wanted);

  bool packsSooner = op.getTransposeWeights() || panel.kernel.isMatrixUnit();
  int64_t mostInPlace = packsSooner ? mostRowsAlong : mostRowsAcross;
  if (panel.decodedStep)
    mostInPlace = mostRowsDecoding;
  readsInPlace = panel.hasPanels ? constant(b, b.getI1Type(), 0)
                                 : rowsOfGroup <= mostInPlace;
  if (panel.multipliesBytes)
    readsInPlace = readsInPlace.like(1);
  Expr runColumns = min(mostRunWords / max(blockWords, 1), mostRunColumns);
  // The lowest tiles read each weight once, so the cache does not bound them.
  runColumns = select(rowsOfGroup <= 2, panel.countPanels(1) * panel.columns(),
                      runColumns);
  if (panel.multipliesBytes)
    runColumns = runColumns.like(mostRunColumns);
  if (!op.getTransposeWeights() && !op.getPacked())
    runColumns = select(readsInPlace, longRun, runColumns);
  runStrips = max(runColumns / stripColumns, 1);
  firstStrips = {indexConstant(b, 0)};
  for (Expr width : widths)
    firstStrips.push_back(firstStrips.back() + ceilDiv(width, stripColumns));
  Expr unitsOfBlock = groups * firstStrips.back();

  // Blocks are as large as fit, unless that leaves too few units to share out.
  Expr fitting = clamp(mostBlockWords / (words + stripColumns), panel.rows,
                       panel.multipliesBytes ? mostByteRows : mostBlockRows);
  Expr forBalance = ceilDiv((threads - 1) * 4, max(unitsOfBlock, 1));
  rowBlocks = min(forBalance, rowsOfGroup / leastBlockRows);
  rowBlocks = max(max(rowBlocks, ceilDiv(rowsOfGroup, fitting)), 1);
  blockRows = roundUp(max(ceilDiv(rowsOfGroup, rowBlocks), 1), panel.rows);
  rowBlocks = ceilDiv(rowsOfGroup, blockRows);
  copiesPanels = !readsInPlace;
  if (panel.hasPanels)
    copiesPanels = panel.widensWeights ? blockRows >= leastRowsToWiden
                                       : copiesPanels.like(0);
  units = unitsOfBlock * rowBlocks;
  tasks = min(wanted, units);
}

} // namespace attn::cpu
