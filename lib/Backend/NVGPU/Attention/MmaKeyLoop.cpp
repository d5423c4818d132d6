// The key loop for sm_80 and later: a feed fills shared memory, and each warp
// multiplies its own rows by every key with mma.sync.
//
// Warps that share their rows have a slice of V's columns each. They multiply
// a part of the keys each, and then trade the products.

#include "dialect/Loads.h"
#include "lib/Backend/NVGPU/Attention/KeyFeed.h"
#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/WarpRows.h"
#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

using Scores = SmallVector<Fragment, 1>;

class MmaKeyLoop {
public:
  MmaKeyLoop(Builder &b, PartialOp op, const Chip &chip)
      : b(b), op(op), chip(chip), shape(op), operands(b, op),
        thread(threadIndex(b)), lane(thread % warpSize),
        firstRow(thread / warpSize % shape.rowWarps() * shape.rowsPerWarp()),
        rowBlocks(shape.rowsPerWarp() / 16),
        steps(Expr(b, op.getSteps()).toI32()),
        products(lane, shape.mma.getTf32()), slice(findSlice(shape, thread)) {
    for (Strided *operand : {&operands.key, &operands.value})
      atRows(operand->strides) = operand->rowStride() & maxRowStride;
  }

  void emit();

private:
  Exprs loadQueries(int rowBlock, Expr panel, int keyStep) const;
  void holdQueriesIfFew();
  Scores multiplyKeys(const SharedTile &keys, int count) const;
  Scores multiplyInParts(const SharedTile &keys) const;
  SharedTile sliceOf(const SharedTile &values) const;

  Builder &b;
  PartialOp op;
  const Chip &chip;
  TileShape shape;
  Operands operands;
  Expr thread, lane, firstRow;
  int rowBlocks;
  Expr steps;
  WarpProducts products;
  std::optional<ColumnSlice> slice;
  std::unique_ptr<KeyFeed> feed;
  /// By key step, then row block. Empty if Q is read anew for each tile.
  SmallVector<Exprs> heldQueries;
};

} // namespace

void MmaKeyLoop::emit() {
  WarpRows rows(op, chip, operands, firstRow, shape.rowsPerWarp(), lane);
  const StagedTerms &terms = rows.getTerms();
  feed = KeyFeed::create(op, chip, operands, terms.plan.sharedBytes,
                         terms.plan.has(Stage::Rows));

  feed->requestQueries();
  terms.requestRows(steps.like(0));
  feed->start();
  holdQueriesIfFew();

  forLoop(b, 0, steps, 1, {rows, *feed}, [&](Expr step) {
    Scores scores = multiplyInParts(feed->awaitKeys(step));

    KeyTile range = inlineKeys(op, step);
    terms.fillLines(range);
    feed->afterScores(step);
    rows.rescale(rows.weigh(scores, range, [&] {
      terms.requestRows(step + 1);
      feed->afterTerms(step);
    }));
    SharedTile values = sliceOf(feed->awaitValues(step));
    if (!weighsNothing(op))
      products.addProduct(rows.output, scores.front(), values);
  });
  rows.finish();
}

SharedTile MmaKeyLoop::sliceOf(const SharedTile &values) const {
  return slice ? values.fromPanel(slice->first / shape.panelWidth()) : values;
}

Exprs MmaKeyLoop::loadQueries(int rowBlock, Expr panel, int keyStep) const {
  if (!heldQueries.empty())
    return heldQueries[keyStep * rowBlocks + rowBlock];
  return products.loadOperand(feed->queries(), firstRow, rowBlock, panel,
                              keyStep);
}

/// Q Kᵀ for the first `count` keys, for each segment.
Scores MmaKeyLoop::multiplyKeys(const SharedTile &keys, int count) const {
  Scores results;
  for (auto [begin, end] : listSegments(op))
    results.push_back(products.multiplyTransposed(
        shape.rowsPerWarp(), std::bind_front(&MmaKeyLoop::loadQueries, this),
        keys, {begin * shape.elementBytes, end * shape.elementBytes}, count));
  return results;
}

/// The same for all keys. A lane has the same place in each warp's fragment, so
/// it trades whole blocks with its twins.
Scores MmaKeyLoop::multiplyInParts(const SharedTile &keys) const {
  int parts = shape.keyParts(), count = shape.keyTile / parts;
  if (parts == 1 || !slice)
    return multiplyKeys(keys, count);
  constexpr int blockBytes = warpSize * chunkBytes;
  int segments = static_cast<int>(shape.problem.products);
  int blocks = shape.keyTile / 8;
  Expr own = firstRow / 16 * (segments * blocks * blockBytes) +
             lane * chunkBytes + shape.scoresOffset();
  auto placeOf = [&](Expr start, size_t segment, int block) {
    return sharedPointer(start + (segment * blocks + block) * blockBytes);
  };

  ifThen(slice->number < parts, {}, [&] {
    Scores mine = multiplyKeys(keys.fromRow(slice->number * count), count);
    Expr start = own + slice->number * (count / 8 * blockBytes);
    for (auto [segment, part] : llvm::enumerate(mine))
      for (int block = 0; block < count / 8; ++block)
        store(placeOf(start, segment, block), part.block(0, block));
  });
  syncBlock(b);
  Scores all(segments, Fragment(b, 16, shape.keyTile));
  for (auto [segment, whole] : llvm::enumerate(all))
    for (int block = 0; block < blocks; ++block)
      llvm::copy(load(placeOf(own, segment, block), b.getF32Type(), 4),
                 whole.block(0, block).begin());
  return all;
}

void MmaKeyLoop::holdQueriesIfFew() {
  constexpr int registersForTiles = 168;
  int scores = shape.keyTile * static_cast<int>(op.getProductCount());
  int needed =
      rowBlocks * (4 * shape.keySteps() + (scores + shape.sliceWidth()) / 2);
  if (operands.query.elementType.isF32() || shape.computes(kKey) ||
      shape.computes(kValue) || needed > registersForTiles)
    return;
  SmallVector<Exprs> held(static_cast<size_t>(shape.keySteps()) * rowBlocks,
                          Exprs(4, lane.like(0)));
  ifThen(steps > 0, held, [&] {
    feed->waitForOldestTile();
    for (auto [i, registers] : llvm::enumerate(held)) {
      int index = static_cast<int>(i);
      llvm::copy(
          loadQueries(index % rowBlocks, lane.like(0), index / rowBlocks),
          registers.begin());
    }
  });
  heldQueries = held;
}

void emitMmaKeyLoop(Builder &b, PartialOp op, const Chip &chip) {
  MmaKeyLoop(b, op, chip).emit();
}

} // namespace attn::nvgpu
