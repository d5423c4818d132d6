// The key loop for sm_80 and later: cp.async fills shared memory, and each warp
// multiplies its own rows by every key with mma.sync.

#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Attention/WarpRows.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "lib/Backend/NVGPU/SharedTile.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// K or V, and its stages in shared memory.
struct Staged {
  const Strided &memory;
  Expr (Operands::*rowOffset)(Expr key) const;
  SwizzledLayout layout;
  int offset;
};

class MmaKeyLoop {
public:
  MmaKeyLoop(Builder &b, PartialOp op, const Chip &chip)
      : b(b), op(op), chip(chip), shape(op), operands(b, op),
        type(operands.query.elementType), thread(threadIndex(b)),
        lane(thread % warpSize),
        firstRow(thread / warpSize * shape.rowsPerWarp()),
        rowBlocks(shape.rowsPerWarp() / 16),
        steps(Expr(b, op.getSteps()).toI32()),
        products(lane, shape.mma.getTf32()),
        keys{operands.key, &Operands::keyOffset, shape.keys(),
             shape.keysOffset()},
        values{operands.value, &Operands::valueOffset, shape.values(),
               shape.valuesOffset()} {
    for (Strided *operand : {&operands.key, &operands.value})
      atRows(operand->strides) = operand->rowStride() & maxRowStride;
  }

  void emit();

private:
  void copyQueries();
  void copy(const Staged &operand, Expr step);
  void waitForOldestTile();
  SharedTile queries() const { return {shape.queries(), lane.like(0), type}; }
  SharedTile tileOf(const Staged &operand, Expr step) const;

  Exprs loadQueries(int rowBlock, Expr panel, int keyStep) const;
  void holdQueriesIfFew();
  SmallVector<Fragment, 1> multiplyKeys(Expr step) const;

  Builder &b;
  PartialOp op;
  const Chip &chip;
  TileShape shape;
  Operands operands;
  Type type;
  Expr thread, lane, firstRow;
  int rowBlocks;
  Expr steps;
  WarpProducts products;
  Staged keys, values;
  /// By key step, then row block. Empty if Q is read anew for each tile.
  SmallVector<Exprs> heldQueries;
};

} // namespace

void MmaKeyLoop::emit() {
  WarpRows rows(op, chip, operands, firstRow, shape.rowsPerWarp(), lane);
  const StagedTerms &terms = rows.getTerms();

  // Tiles are copied in the order K₀ V₀ K₁ V₁ …, one group each. As soon as the
  // block is done with a tile, the copy that reuses its memory starts.
  copyQueries();
  terms.requestRows(steps.like(0));
  for (int step = 0; step < shape.stages; ++step) {
    copy(keys, steps.like(step));
    if (step + 1 < shape.stages)
      copy(values, steps.like(step));
  }
  holdQueriesIfFew();

  // A table's rows come one step ahead, in the group of a tile of K.
  bool stagesRows = terms.plan.has(Stage::Rows);
  forLoop(b, 0, steps, 1, rows, [&](Expr step) {
    waitForOldestTile();
    copy(values, step + (shape.stages - 1));
    SmallVector<Fragment, 1> scores = multiplyKeys(step);

    KeyTile range = inlineKeys(op, step);
    terms.fillLines(range);
    if (stagesRows) {
      waitForCopies(b, std::min(shape.stages - 1, 1));
      syncBlock(b);
    } else {
      waitForOldestTile();
      copy(keys, step + shape.stages);
    }
    rows.rescale(rows.weigh(scores, range, [&] {
      terms.requestRows(step + 1);
      if (stagesRows)
        copy(keys, step + shape.stages);
    }));
    if (!weighsNothing(op))
      products.addProduct(rows.output, scores.front(), tileOf(values, step));
  });
  rows.finish();
}

//===----------------------------------------------------------------------===//
// Global to shared memory
//===----------------------------------------------------------------------===//

// Rows past a tile's end repeat its last one. Nothing out of bounds or past a
// sequence's length is read, and the mask gives the repeats no weight.

void MmaKeyLoop::copyQueries() {
  ifThen(steps > 0, {}, [&] {
    queries().copyAsync(shape.threads(), [&](Expr row) {
      Exprs at = operands.coordinatesOf(min(row, operands.rows - 1));
      return globalPointer(operands.query, operands.queryOffset(at));
    });
  });
}

void MmaKeyLoop::copy(const Staged &operand, Expr step) {
  ifThen(step < steps, {}, [&] {
    KeyTile range = inlineKeys(op, step);
    tileOf(operand, step).copyAsync(shape.threads(), [&](Expr row) {
      Expr key = min(range.begin + row, range.end - 1);
      return globalPointer(operand.memory, (operands.*operand.rowOffset)(key));
    });
  });
  commitCopies(b);
}

/// Once it returns, every warp has also finished with the tile before.
void MmaKeyLoop::waitForOldestTile() {
  waitForCopies(b, 2 * shape.stages - 2);
  syncBlock(b);
}

SharedTile MmaKeyLoop::tileOf(const Staged &operand, Expr step) const {
  Expr stage = step % shape.stages * operand.layout.size();
  return {operand.layout, stage + operand.offset, type};
}

//===----------------------------------------------------------------------===//
// Q as an operand
//===----------------------------------------------------------------------===//

Exprs MmaKeyLoop::loadQueries(int rowBlock, Expr panel, int keyStep) const {
  if (!heldQueries.empty())
    return heldQueries[keyStep * rowBlocks + rowBlock];
  return products.loadOperand(queries(), firstRow, rowBlock, panel, keyStep);
}

/// Q Kᵀ, for each segment.
SmallVector<Fragment, 1> MmaKeyLoop::multiplyKeys(Expr step) const {
  SmallVector<Fragment, 1> results;
  for (auto [begin, end] : listSegments(op))
    results.push_back(products.multiplyTransposed(
        shape.rowsPerWarp(), std::bind_front(&MmaKeyLoop::loadQueries, this),
        tileOf(keys, step),
        {begin * shape.elementBytes, end * shape.elementBytes}));
  return results;
}

void MmaKeyLoop::holdQueriesIfFew() {
  constexpr int registersForTiles = 168;
  int scores = shape.keyTile * static_cast<int>(op.getProductCount());
  int needed = rowBlocks *
               (4 * shape.keySteps() + (scores + shape.paddedValueWidth()) / 2);
  if (type.isF32() || needed > registersForTiles)
    return;
  SmallVector<Exprs> held(static_cast<size_t>(shape.keySteps()) * rowBlocks,
                          Exprs(4, lane.like(0)));
  ifThen(steps > 0, held, [&] {
    waitForOldestTile();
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
