#include "lib/Backend/CPU/Backward/Product.h"

#include "dialect/Tensors.h"

using namespace mlir;

namespace attn::cpu {

RowsOf TileProduct::locate(Value operand, const Operands &operands) const {
  Strided memory(b, operand);
  Exprs counts = sizesOf(b, tile.op.getOutputGradient());
  counts.pop_back();
  Expr first = memory.matrixOffset(counts, wrap(b, tile.op.getOrigin())) +
               operands.firstColumn * atColumns(memory.strides);
  Strided part = memory;
  if (operands.width)
    atColumns(part.sizes) = indexConstant(b, operands.width);
  Matrix matrix(part, tile.simd);
  matrix.flat = Buffer({b, memory.flat()});
  return {matrix, first, memory.rowStride()};
}

Buffer TileProduct::allocate(ArrayRef<Term> shape) const {
  return Buffer::scratch(b, b.getF32Type(), shape);
}

TileProduct::TileProduct(const Tile &tile, const Spans &spans,
                         const Operands &operands)
    : scores(tile.allocateScores(tile.mostRows)), tile(tile), spans(spans),
      b(tile.b), format(tile.kernel.format), lanes(tile.lanes),
      perWord(tile.perWord), factor(operands.factor), unit(operands.unit),
      ofQueries(locate(operands.ofQueries, operands)),
      ofKeys(locate(operands.ofKeys, operands)) {
  Expr width = ofKeys.matrix.width;
  depth = roundUp(ceilDiv(width, perWord), tile.kernel.stepWords());
  columns = roundUp(tile.blocking.cover(width).back().end, lanes);
  columnPitch = pitchFor(roundUp(columns, tile.panelSlots));
  depthPitch = perWord == 1 ? columnPitch : pitchFor(depth);
  int64_t groups = tile.mostSlots / lanes, words = tile.mostRows / perWord;

  queryWords = queryRows = allocate({tile.mostRows, depthPitch});
  keyGroups = allocate({groups, roundUp(depth, lanes), lanes});
  staging = allocate({lanes, columnPitch});
  byRows = bySlots = scores;
  if (operands.queryGradient) {
    queryGradient = locate(operands.queryGradient, operands);
    keyWords = allocate({tile.mostSlots / perWord, columnPitch});
    querySums = allocate({tile.mostRows, columnPitch});
  }
  if (!operands.keyGradient)
    return;
  keyGradient = locate(operands.keyGradient, operands);
  keySums = allocate({groups, columns, lanes});
  if (perWord == 1)
    return;
  queryWords = allocate({words, columnPitch});
  byRows = tile.allocateScores(words);
  rowPitch = pitchFor(indexConstant(b, words));
  if (tile.kernel.isMatrixUnit())
    queryColumns = allocate({columns, rowPitch});
}

/// to[row][word of columns], with zeros for the rows that are not kept. Only
/// words of one element are scaled.
void TileProduct::copyRows(const RowsOf &from, Expr first, Expr count,
                           RowTest isKept, const Buffer &to,
                           double scale) const {
  from.matrix.branchOnStride({}, [&](const Matrix &matrix) {
    forLoop(b, 0, count, 1, {}, [&](Expr row) {
      auto copy = [&] {
        matrix.forEachColumn(lanes * perWord, {}, [&](Expr column) {
          Expr start = from.at(first + row);
          to.store(perWord == 1 ? matrix.load(start, column) * scale
                                : bitcast(matrix.loadBits(start, column,
                                                          lanes * perWord),
                                          b.getF32Type()),
                   {row, column / perWord});
        });
      };
      ifThen(isKept(row), {}, copy, [&] {
        forLoop(b, 0, depth, lanes, {}, [&](Expr word) {
          to.store(floatVector(b, lanes, 0), {row, word});
        });
      });
    });
  });
}

/// to[word of rows][column]. Queries share a word with their neighbour, and
/// keys with the next group, as `packCotangents` has it.
void TileProduct::interleaveRows(const RowsOf &from, Expr first, Expr count,
                                 RowTest isKept, bool areKeys,
                                 const Buffer &to) const {
  int64_t apart = areKeys ? lanes : 1;
  from.matrix.branchOnStride({}, [&](const Matrix &matrix) {
    forLoop(b, 0, count / perWord, 1, {}, [&](Expr word) {
      Exprs starts, kept;
      for (int64_t i = 0; i < perWord; ++i) {
        Expr row = (word / apart * perWord + i) * apart + word % apart;
        kept.push_back(isKept(row));
        starts.push_back(from.at(first + select(kept.back(), row, 0)));
      }
      matrix.forEachColumn(lanes, {}, [&](Expr column) {
        Expr bits = broadcast(i32Constant(b, 0), lanes);
        for (int64_t i = 0; i < perWord; ++i) {
          Expr part =
              perWord == 1
                  ? bitcast(matrix.load(starts[i], column), b.getI32Type())
                  : zeroExtend(matrix.loadBits(starts[i], column, lanes),
                               b.getI32Type());
          bits = bits | select(kept[i], part << (16 * i), 0);
        }
        Expr words = bitcast(bits, b.getF32Type());
        // A hidden key's cotangent is 0, which a NaN here would undo. A visible
        // key that is not finite shows in its cotangent instead.
        if (areKeys)
          words =
              format.drop(words, !format.isFinite(format.magnitudes(words)));
        to.store(words, {word, column});
      });
    });
  });
}

/// to[first + row] += scale · from[row]
void TileProduct::addRows(const Buffer &from, Expr count, const RowsOf &to,
                          Expr first, double scale) const {
  to.matrix.branchOnStride({}, [&](const Matrix &matrix) {
    forLoop(b, 0, count, 1, {}, [&](Expr row) {
      Expr start = to.at(first + row);
      matrix.forEachColumn(lanes, {}, [&](Expr column) {
        matrix.store(fma(from.load({row, column}, lanes), scale,
                         matrix.load(start, column)),
                     start, column);
      });
    });
  });
}

void TileProduct::packKeys() const {
  forLoop(b, 0, tile.paddedKeys, lanes, {}, [&](Expr slot) {
    Expr group = slot / lanes;
    copyRows(
        ofKeys, tile.firstKey + slot, slot.like(lanes),
        [&](Expr lane) { return slot + lane < tile.keys; }, staging);
    forLoop(b, 0, depth, lanes, {}, [&](Expr word) {
      transposeSquare(
          lanes, [&](int64_t i) { return staging.load({i, word}, lanes); },
          [&](int64_t i, Expr x) { keyGroups.store(x, {group, word + i, 0}); });
    });
    if (keyGradient)
      forLoop(b, 0, columns, 1, {}, [&](Expr column) {
        keySums.store(floatVector(b, lanes, 0), {group, column, 0});
      });
  });
  if (queryGradient)
    interleaveRows(
        ofKeys, tile.firstKey, tile.paddedKeys,
        [&](Expr slot) { return slot < tile.keys; }, /*areKeys=*/true,
        keyWords);
}

void TileProduct::storeKeyGradient() const {
  if (!keyGradient)
    return;
  forLoop(b, 0, tile.keys, lanes, {}, [&](Expr slot) {
    forLoop(b, 0, ofKeys.matrix.width, lanes, {}, [&](Expr column) {
      transposeSquare(
          lanes,
          [&](int64_t i) {
            return keySums.load({slot / lanes, column + i, 0}, lanes);
          },
          [&](int64_t i, Expr x) { staging.store(x, {i, column}); });
    });
    addRows(staging, min(tile.keys - slot, lanes), *keyGradient,
            tile.firstKey + slot, perWord == 1 ? 1 / unit : factor);
  });
}

void TileProduct::packQueries(const Queries &queries, RowTest isIdle) const {
  auto isKept = [&](Expr row) {
    return (row < queries.count) & !isIdle(min(row, queries.count - 1));
  };
  Expr rows = tile.padRows(queries.count);
  copyRows(ofQueries, queries.begin, rows, isKept, queryRows, factor * unit);
  if (!keyGradient || perWord == 1)
    return;
  interleaveRows(ofQueries, queries.begin, rows, isKept, /*areKeys=*/false,
                 queryWords);
  if (!tile.kernel.isMatrixUnit())
    return;
  forLoop(b, 0, rows / perWord, lanes, {}, [&](Expr word) {
    forLoop(b, 0, columns, lanes, {}, [&](Expr column) {
      transposeSquare(
          lanes,
          [&](int64_t i) { return queryWords.load({word + i, column}, lanes); },
          [&](int64_t i, Expr x) {
            queryColumns.store(x, {column + i, word});
          });
    });
  });
}

void TileProduct::multiply(function_ref<void(Expr, Expr)> before) const {
  auto [height, groups, step] = tile.blocking;
  forLoop(b, 0, tile.keys, tile.panelSlots, {}, [&](Expr slot) {
    Span rows = spans.rowsOfPanel(slot);
    forLoop(
        b, rows.begin / height * height, rows.end, height, {}, [&](Expr row) {
          before(row, slot);
          auto left = [&](int64_t i, Expr word) {
            return Place{queryRows, {row + i, word}, depthPitch};
          };
          auto right = [&](int64_t group, Expr word) {
            return Place{keyGroups, {slot / lanes + group, word, 0}, lanes};
          };
          tile.kernel.multiplyInto(
              {height, groups, depth.like(0), depth, left, right},
              [&](int64_t i, int64_t group) {
                return Place{
                    scores, {row + i, slot + group * lanes}, tile.scorePitch};
              },
              /*adds=*/constant(b, b.getI1Type(), 0));
        });
  });
}

Expr TileProduct::load(Expr row, Expr slot) const {
  return scores.load({row, slot}, lanes) * (perWord == 1 ? 1 : factor * unit);
}

/// The two groups that share words come first in their row, where dX was.
void TileProduct::packCotangents(Expr lastRow) const {
  if (perWord == 1)
    return;
  forLoop(b, 0, tile.paddedKeys, 2 * lanes, {}, [&](Expr slot) {
    Exprs rows = {lastRow - 1, lastRow}, left, right;
    for (Expr row : rows) {
      left.push_back(scores.load({row, slot}, lanes));
      right.push_back(scores.load({row, slot + lanes}, lanes));
    }
    if (keyGradient) {
      byRows.store(format.pack(left), {lastRow / 2, slot});
      byRows.store(format.pack(right), {lastRow / 2, slot + lanes});
    }
    if (queryGradient)
      for (auto [row, x, y] : llvm::zip_equal(rows, left, right))
        bySlots.store(format.pack({x, y}), {row, slot / 2});
  });
}

void TileProduct::addToKeyGradient() const {
  if (!keyGradient)
    return;
  int64_t step = tile.kernel.stepElements();
  forLoop(b, 0, tile.keys, tile.panelSlots, {}, [&](Expr slot) {
    Span rows = spans.rowsOfPanel(slot);
    Expr begin = rows.begin / step * step / perWord;
    Expr end = ceilDiv(rows.end, perWord);
    auto addColumns = [&](int64_t count, Expr column) {
      auto left = [&](int64_t i, Expr word) -> Place {
        if (tile.kernel.isMatrixUnit())
          return {queryColumns, {column + i, word}, rowPitch};
        return {queryWords, {word, column + i}};
      };
      auto right = [&](int64_t group, Expr word) {
        return Place{byRows, {word, slot + group * lanes}, tile.scorePitch};
      };
      tile.kernel.multiplyInto(
          {count, tile.blocking.groups, begin, end, left, right},
          [&](int64_t i, int64_t group) {
            return Place{keySums, {slot / lanes + group, column + i, 0}, lanes};
          },
          /*adds=*/constant(b, b.getI1Type(), 1));
    };
    ifThen(!rows.isEmpty(), {}, [&] {
      for (const ColumnRun &run : tile.blocking.cover(ofKeys.matrix.width))
        forLoop(b, run.begin, run.end, run.columns, {},
                [&](Expr column) { addColumns(run.columns, column); });
    });
  });
}

void TileProduct::addToQueryGradient(const Queries &queries) const {
  if (!queryGradient)
    return;
  int64_t height = tile.blocking.rows, step = lanes * perWord;
  auto multiplyPanel = [&](int64_t vectors, Expr column) {
    forLoop(b, 0, queries.count, height, {}, [&](Expr row) {
      Span slots = spans.slotsOfBlock(row);
      auto left = [&](int64_t i, Expr word) {
        return Place{bySlots, {row + i, word}, tile.scorePitch};
      };
      auto right = [&](int64_t vector, Expr word) {
        return Place{keyWords, {word, column + vector * lanes}, columnPitch};
      };
      tile.kernel.multiplyInto(
          {height, vectors, slots.begin / step * lanes,
           ceilDiv(slots.end, step) * lanes, left, right},
          [&](int64_t i, int64_t vector) {
            return Place{
                querySums, {row + i, column + vector * lanes}, columnPitch};
          },
          /*adds=*/constant(b, b.getI1Type(), 0));
    });
  };
  // Where the width is known, the last panel is no wider than it has to be.
  Expr width = roundUp(ofKeys.matrix.width, lanes);
  int64_t rest = width.asConstant().value_or(0) % tile.panelSlots;
  forLoop(b, 0, width - rest, tile.panelSlots, {},
          [&](Expr column) { multiplyPanel(tile.blocking.groups, column); });
  if (rest > 0)
    multiplyPanel(rest / lanes, width - rest);
  addRows(querySums, queries.count, *queryGradient, queries.begin, factor);
}

void TileProduct::prefetch(const Queries &queries, const Queries &next,
                           Expr row) const {
  ofQueries.matrix.prefetch(ofQueries.at(next.begin + row));
  if (queryGradient)
    queryGradient->matrix.prefetch(queryGradient->at(queries.begin + row));
}

} // namespace attn::cpu
