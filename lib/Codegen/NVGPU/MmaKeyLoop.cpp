// The key loop for sm_80 and later: cp.async fills shared memory, and each warp
// multiplies its own rows by every key with mma.sync.

#include "lib/Codegen/NVGPU/Instructions.h"
#include "lib/Codegen/NVGPU/KeyLoops.h"
#include "lib/Codegen/NVGPU/Resources.h"
#include "lib/Codegen/NVGPU/WarpRows.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// The registers of one operand of mma.sync. An f32 is split into two tf32
/// numbers, `high` and the `low` that rounding left over.
struct MmaOperand {
  Exprs high, low;
};

class MmaKeyLoop {
public:
  MmaKeyLoop(Builder &b, PartialOp op)
      : b(b), op(op), shape(op), operands(b, op),
        type(operands.query.elementType), thread(threadIndex(b)),
        lane(thread % warpSize),
        firstRow(thread / warpSize * shape.rowsPerWarp()),
        rowBlocks(shape.rowsPerWarp() / 16),
        steps(Expr(b, op.getSteps()).toI32()) {
    for (Strided *operand : {&operands.key, &operands.value}) {
      Expr &rowStride = operand->strides[operand->strides.size() - 2];
      rowStride = rowStride & maxRowStride;
    }
  }

  void emit();

private:
  void copyTile(SwizzledLayout layout, Expr offset,
                function_ref<Expr(Expr row)> rowPointer);
  void copyQueries();
  void copyKeys(Expr step);
  void copyValues(Expr step);
  void waitForOldestTile();
  Expr keysAt(Expr step) const;
  Expr valuesAt(Expr step) const;

  MmaOperand split(ArrayRef<Expr> registers) const;
  void multiplyAdd(MutableArrayRef<Expr> sum, const MmaOperand &lhs,
                   const MmaOperand &rhs) const;
  Exprs loadQueries(int rowBlock, Expr panel, int keyStep) const;
  void holdQueriesIfFew();
  void addScores(Fragment &scores, Expr step, Expr panel, int keyStep);
  Fragment multiplyQueriesByKeys(Expr step);
  void addWeightedValues(Fragment &output, Fragment &weights, Expr step);
  void addWeightedF32Values(Fragment &output, Fragment &weights, Expr step);

  Builder &b;
  PartialOp op;
  TileShape shape;
  Operands operands;
  Type type;
  Expr thread, lane, firstRow;
  int rowBlocks;
  Expr steps;
  /// By key step, then row block. Empty if Q is read anew for each tile.
  SmallVector<Exprs> heldQueries;
};

} // namespace

void MmaKeyLoop::emit() {
  WarpRows rows(op, operands, firstRow, shape.rowsPerWarp(), lane);

  // Tiles are copied in the order K₀ V₀ K₁ V₁ …, one group each. As soon as the
  // block is done with a tile, the copy that reuses its memory starts.
  copyQueries();
  for (int step = 0; step < shape.stages; ++step) {
    copyKeys(steps.like(step));
    if (step + 1 < shape.stages)
      copyValues(steps.like(step));
  }
  holdQueriesIfFew();

  forLoop(b, 0, steps, 1, rows, [&](Expr step) {
    waitForOldestTile();
    copyValues(step + (shape.stages - 1));
    Fragment scores = multiplyQueriesByKeys(step);

    waitForOldestTile();
    copyKeys(step + shape.stages);
    rows.rescale(rows.softmax(scores, inlineKeys(op, step)));
    addWeightedValues(rows.output, scores, step);
  });
  rows.finish();
}

//===----------------------------------------------------------------------===//
// Global to shared memory
//===----------------------------------------------------------------------===//

void MmaKeyLoop::copyTile(SwizzledLayout layout, Expr offset,
                          function_ref<Expr(Expr row)> rowPointer) {
  // Eight adjacent threads copy one row of a panel.
  constexpr int across = SwizzledLayout::chunksInPanel;
  int rowsAtOnce = shape.threads() / across;
  Position<Expr> own{thread / across, thread % across};

  for (int first = 0; first < layout.rows; first += rowsAtOnce) {
    int phase = first % SwizzledLayout::period;
    Expr inTile = first + rowsAtOnce <= layout.rows
                      ? constant(b, b.getI1Type(), 1)
                      : own.row < layout.rows - first;
    ifThen(inTile, {}, [&] {
      Expr source = rowPointer(own.row + first);
      for (int panel = 0; panel < layout.panels(); ++panel) {
        // Columns past the width become zeros, which add nothing to a product.
        int left = layout.rowBytes - panel * SwizzledLayout::panelBytes;
        Expr column = own.column * chunkBytes, bytes = thread.like(chunkBytes);
        if (left < SwizzledLayout::panelBytes) {
          bytes = clamp(left - column, 0, chunkBytes);
          column = select(column < left, column, 0);
        }
        Expr target = layout.offsetOf<Expr>({own.row + phase, own.column},
                                            {first - phase, panel * across});
        copyChunkAsync(sharedPointer(offset + target),
                       advance(advance(source, column),
                               panel * SwizzledLayout::panelBytes),
                       bytes);
      }
    });
  }
}

// Rows past a tile's end repeat its last one. Nothing out of bounds or past a
// sequence's length is read, and the mask gives the repeats no weight.

void MmaKeyLoop::copyQueries() {
  ifThen(steps > 0, {}, [&] {
    copyTile(shape.queries(), thread.like(0), [&](Expr row) {
      Exprs at = operands.coordinatesOf(min(row, operands.rows - 1));
      return globalPointer(operands.query, operands.queryOffset(at));
    });
  });
}

void MmaKeyLoop::copyKeys(Expr step) {
  ifThen(step < steps, {}, [&] {
    KeyTile keys = inlineKeys(op, step);
    copyTile(shape.keys(), keysAt(step), [&](Expr row) {
      Expr key = min(keys.begin + row, keys.end - 1);
      return globalPointer(operands.key, operands.keyOffset(key));
    });
  });
  commitCopies(b);
}

void MmaKeyLoop::copyValues(Expr step) {
  ifThen(step < steps, {}, [&] {
    KeyTile keys = inlineKeys(op, step);
    copyTile(shape.values(), valuesAt(step), [&](Expr row) {
      Expr key = min(keys.begin + row, keys.end - 1);
      return globalPointer(operands.value, operands.valueOffset(key));
    });
  });
  commitCopies(b);
}

/// Once it returns, every warp has also finished with the tile before.
void MmaKeyLoop::waitForOldestTile() {
  waitForCopies(b, 2 * shape.stages - 2);
  syncBlock(b);
}

Expr MmaKeyLoop::keysAt(Expr step) const {
  return step % shape.stages * shape.keys().size() + shape.keysOffset();
}

Expr MmaKeyLoop::valuesAt(Expr step) const {
  return step % shape.stages * shape.values().size() + shape.valuesOffset();
}

//===----------------------------------------------------------------------===//
// The two products
//===----------------------------------------------------------------------===//

MmaOperand MmaKeyLoop::split(ArrayRef<Expr> registers) const {
  if (!type.isF32())
    return {Exprs(registers)};
  MmaOperand operand;
  for (Expr bits : registers) {
    Expr whole = bitcast(bits, type);
    operand.high.push_back(roundToTf32(whole));
    if (!shape.schedule.tf32)
      operand.low.push_back(
          roundToTf32(whole - bitcast(operand.high.back(), type)));
  }
  return operand;
}

void MmaKeyLoop::multiplyAdd(MutableArrayRef<Expr> sum, const MmaOperand &lhs,
                             const MmaOperand &rhs) const {
  if (lhs.low.empty()) {
    llvm::copy(mmaSync(type, lhs.high, rhs.high, sum), sum.begin());
    return;
  }
  // Tensor cores truncate as they accumulate, a bias that would grow with the
  // number of keys. So each product starts from zero and is added outside them.
  Exprs product(4, f32Constant(b, 0));
  product = mmaSync(type, lhs.low, rhs.high, product);
  product = mmaSync(type, lhs.high, rhs.low, product);
  product = mmaSync(type, lhs.high, rhs.high, product);
  for (auto [total, term] : llvm::zip_equal(sum, product))
    total = total + term;
}

Exprs MmaKeyLoop::loadQueries(int rowBlock, Expr panel, int keyStep) const {
  if (!heldQueries.empty())
    return heldQueries[keyStep * rowBlocks + rowBlock];
  Position<Expr> chunk = rowsFirstChunk(lane);
  chunk.row = chunk.row + firstRow;
  return loadMatrices(sharedPointer(
      panel * shape.queries().panelSize() +
      shape.queries().offsetOf(chunk, {16 * rowBlock, 2 * keyStep})));
}

void MmaKeyLoop::holdQueriesIfFew() {
  constexpr int registersForTiles = 168;
  int needed = rowBlocks * (4 * shape.keySteps() +
                            (shape.keyTile + shape.paddedValueWidth()) / 2);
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

/// Covers the 32 bytes of each row that lie `keyStep` steps after `panel`.
void MmaKeyLoop::addScores(Fragment &scores, Expr step, Expr panel,
                           int keyStep) {
  SmallVector<MmaOperand> queries;
  for (int m = 0; m < rowBlocks; ++m)
    queries.push_back(split(loadQueries(m, panel, keyStep)));
  Expr tile = keysAt(step) + panel * shape.keys().panelSize();
  Position<Expr> chunk = columnsFirstChunk(lane);
  for (int n = 0; n < shape.keyTile / 8; n += 2) {
    Exprs pair = loadMatrices(sharedPointer(
        tile + shape.keys().offsetOf(chunk, {8 * n, 2 * keyStep})));
    MmaOperand first = split({pair[0], pair[1]}),
               second = split({pair[2], pair[3]});
    for (int m = 0; m < rowBlocks; ++m) {
      multiplyAdd(scores.block(m, n), queries[m], first);
      multiplyAdd(scores.block(m, n + 1), queries[m], second);
    }
  }
}

Fragment MmaKeyLoop::multiplyQueriesByKeys(Expr step) {
  Fragment scores(b, shape.rowsPerWarp(), shape.keyTile);
  // The products of f32 do not wait for each other. Unrolled, ptxas starts so
  // many at once that it spills.
  constexpr int stepsInPanel = SwizzledLayout::chunksInPanel / 2;
  int looped = type.isF32() ? shape.keySteps() / stepsInPanel : 0;
  if (looped > 0)
    forLoop(b, step.like(0), looped, 1, scores, [&](Expr panel) {
      for (int k = 0; k < stepsInPanel; ++k)
        addScores(scores, step, panel, k);
    });
  for (int k = looped * stepsInPanel; k < shape.keySteps(); ++k)
    addScores(scores, step, step.like(0), k);
  return scores;
}

void MmaKeyLoop::addWeightedValues(Fragment &output, Fragment &weights,
                                   Expr step) {
  if (type.isF32()) {
    addWeightedF32Values(output, weights, step);
    return;
  }
  Exprs packed = weights.pack(type);
  Expr tile = valuesAt(step);
  Position<Expr> chunk = rowsFirstChunk(lane);
  int keySteps = shape.keyTile / 16;
  for (int k = 0; k < keySteps; ++k)
    for (int n = 0; n < shape.paddedValueWidth() / 8; n += 2) {
      Exprs pair = loadMatrices(
          sharedPointer(tile + shape.values().offsetOf(chunk, {16 * k, n})),
          /*transposed=*/true);
      for (int m = 0; m < rowBlocks; ++m) {
        size_t block = m * keySteps + k;
        MmaOperand lhs = split(ArrayRef(packed).slice(4 * block, 4));
        multiplyAdd(output.block(m, n), lhs, {{pair[0], pair[1]}});
        multiplyAdd(output.block(m, n + 1), lhs, {{pair[2], pair[3]}});
      }
    }
}

/// A tf32 product wants a lane to hold keys t and t + 4, but the weights it has
/// are those of keys 2t and 2t + 1. A sum may take its terms in any order, so
/// the lane reads those two rows of V instead.
void MmaKeyLoop::addWeightedF32Values(Fragment &output, Fragment &weights,
                                      Expr step) {
  Expr column = lane / 4;
  Expr tile = valuesAt(step) + column % 4 * 4;
  for (int k = 0; k < shape.keyTile / 8; ++k) {
    SmallVector<MmaOperand> lhs;
    for (int m = 0; m < rowBlocks; ++m) {
      ArrayRef<Expr> w = weights.block(m, k);
      lhs.push_back(split({w[0], w[2], w[1], w[3]}));
    }
    for (int n = 0; n < shape.paddedValueWidth() / 8; ++n) {
      Exprs elements;
      for (int key : {0, 1}) {
        Expr offset = shape.values().offsetOf<Expr>(
            {lane % 4 * 2 + key, column / 4}, {8 * k, 2 * n});
        elements.push_back(load(sharedPointer(tile + offset), type));
      }
      MmaOperand rhs = split(elements);
      for (int m = 0; m < rowBlocks; ++m)
        multiplyAdd(output.block(m, n), lhs[m], rhs);
    }
  }
}

void emitMmaKeyLoop(Builder &b, PartialOp op) { MmaKeyLoop(b, op).emit(); }

} // namespace attn::nvgpu
