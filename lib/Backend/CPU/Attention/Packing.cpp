#include "lib/Backend/CPU/Attention/Packing.h"

#include "dialect/Loads.h"
#include "lib/Backend/CPU/Attention/Shifts.h"
#include "lib/Backend/CPU/FinishRow.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn::cpu {

PackedOperands::PackedOperands(const Task &task, Blocking wide, Blocking narrow)
    : format(task.kernel.format),
      remainingScale(task.usesPairs ? task.scale : 1),
      depth(roundUp(ceilDiv(task.key.width, format.elements()),
                    task.kernel.stepWords())),
      slots(llvm::alignTo(
          std::max<int64_t>(task.schedule.getKeyTile(), narrow.rows),
          task.kernel.isMatrixUnit() ? task.simd.lanes * 2 : 1)),
      columns(roundUp(max(wide.cover(task.value.width).back().end,
                          narrow.cover(task.value.width).back().end),
                      task.simd.lanes)),
      task(task), b(task.b), lanes(task.simd.lanes), leastSlots(narrow.rows) {
  Type word = b.getF32Type();
  int64_t groups = llvm::divideCeil(task.schedule.getQueryTile(), lanes);
  Expr paddedDepth = roundUp(depth, lanes);
  queries = Buffer::scratch(b, word, {groups, paddedDepth, lanes});
  // A row's last vector reaches into the next row, which is written later.
  Buffer keys = Buffer::scratch(b, word, {slots * depth + lanes});
  keyCopy = Buffer({b, Strided(b, keys.memref).flat()});
  values = Buffer::scratch(
      b, word, {llvm::divideCeil(slots, format.elements()), pitchFor(columns)});
  outputs = Buffer::scratch(b, word, {groups, columns, lanes});
  staging = Buffer::scratch(b, word, {lanes, max(paddedDepth, columns)});
  if (!task.kernel.isMatrixUnit())
    return;
  transposedPitch = pitchFor(depth.like(0) + slots / format.elements());
  transposedValues = Buffer::scratch(b, word, {columns, transposedPitch});
}

Expr PackedOperands::loadWords(const Matrix &matrix, Expr row,
                               Expr column) const {
  if (format.elements() == 1)
    return matrix.load(row, column);
  return bitcast(matrix.loadBits(row, column, lanes * 2), b.getF32Type());
}

void PackedOperands::clearOutputs(Expr group) const {
  forLoop(b, 0, columns, 1, {}, [&](Expr column) {
    outputs.store(floatVector(b, lanes, 0), {group, column, 0});
  });
}

void PackedOperands::packQueries(Expr group) const {
  int64_t perWord = format.elements();
  auto loadScaled = [&](const Matrix &query, Expr row, Expr column) {
    Expr words = loadWords(query, row, column);
    return perWord == 1 ? words * task.scale : words;
  };
  auto transpose = [&](function_ref<Expr(int64_t lane, Expr word)> take) {
    forLoop(b, 0, depth, lanes, {}, [&](Expr word) {
      transposeSquare(
          lanes, [&](int64_t i) { return take(i, word); },
          [&](int64_t i, Expr x) { queries.store(x, {group, word + i, 0}); });
    });
  };
  auto inPlace = [&](const Matrix &query) {
    Exprs rows;
    for (int64_t lane = 0; lane < lanes; ++lane)
      rows.push_back(task.queryRow(group * lanes + lane));
    transpose([&](int64_t lane, Expr word) {
      return loadScaled(query, rows[lane], word * perWord);
    });
  };
  auto staged = [&](const Matrix &query) {
    forLoop(b, 0, lanes, 1, {}, [&](Expr lane) {
      Expr row = task.queryRow(group * lanes + lane);
      query.forEachColumn(lanes * perWord, {}, [&](Expr column) {
        staging.store(loadScaled(query, row, column), {lane, column / perWord});
      });
    });
  };
  task.query.branchOnRegularity(lanes * perWord, inPlace,
                                [&](const Matrix &query) {
                                  query.branchOnStride({}, staged);
                                  transpose([&](int64_t lane, Expr word) {
                                    return staging.load({lane, word}, lanes);
                                  });
                                });
}

void PackedOperands::computeKeys(const ComputedRows &rows, const Keys &tile,
                                 Expr slot) const {
  int64_t perWord = format.elements();
  auto put = [&](Expr elements, Expr column) {
    keyCopy.store(bitcast(elements.to(format.elementType()), b.getF32Type()),
                  {slot * depth + column / perWord});
  };
  LoadLine line = rows.lineOf(tile.at(slot));
  rows.forEachColumn(lanes, {}, [&](Expr column) {
    put(rows.load(line, column, lanes), column);
  });
  Expr end = roundUp(rows.width, lanes);
  forLoop(b, end, max(end, depth * perWord), lanes, {},
          [&](Expr column) { put(floatVector(b, lanes, 0), column); });
}

KeyWords PackedOperands::packKeys(const Keys &tile) const {
  int64_t perWord = format.elements();
  // Copies of the last key fill a register tile; they change no maximum.
  Expr filled = task.kernel.usesTiles() ? roundUp(tile.count, leastSlots)
                                        : max(tile.count, leastSlots);
  if (std::optional<ComputedRows> computed = ComputedRows::of(task, kKey)) {
    computed->branchOnStride(tile.begin, {}, [&](const ComputedRows &rows) {
      forLoop(b, 0, filled, 1, {},
              [&](Expr slot) { computeKeys(rows, tile, slot); });
    });
    return {keyCopy, depth.like(0)};
  }
  auto copy = [&](const Matrix &key) {
    forLoop(b, 0, filled, 1, {}, [&](Expr slot) {
      Expr row = task.operands.keyOffset(tile.at(slot));
      key.forEachColumn(lanes * perWord, {}, [&](Expr column) {
        keyCopy.store(loadWords(key, row, column),
                      {slot * depth + column / perWord});
      });
    });
  };
  if (!task.key.elementType.isF32() || task.op.getPageTable() ||
      task.kernel.usesTiles()) {
    task.key.branchOnStride({}, copy);
    return {keyCopy, depth.like(0)};
  }
  ArrayRef<Expr> strides = task.operands.key.strides;
  Expr isDense = equal(strides.back(), 1) & equal(atRows(strides), depth);
  Expr inPlace = isDense & (tile.count >= leastSlots);
  ifThen(!inPlace, {}, [&] { task.key.branchOnStride({}, copy); });
  return {Buffer(select(inPlace, task.key.flat.memref, keyCopy.memref)),
          select(inPlace, task.operands.keyOffset(tile.begin), 0)};
}

Expr PackedOperands::loadValueWords(const Keys &tile, ArrayRef<ValueRow> rows,
                                    Expr slot, Expr column) const {
  if (format.elements() == 1)
    return rows[0](column).toF32();
  auto loadHalves = [&](const ValueRow &row) {
    Expr halves = row(column).to(format.elementType());
    return zeroExtend(bitcast(halves, b.getI16Type()), b.getI32Type());
  };
  Expr low = loadHalves(rows[0]), high = loadHalves(rows[1]) << 16;
  Expr kept = select(slot + 1 < tile.count, i32Constant(b, -1), 0);
  return bitcast(low | (high & kept), b.getF32Type());
}

Buffer PackedOperands::viewValues(const KeyWords &keys) const {
  if (!task.hasValueInKey || task.usesPairs || task.kernel.isMatrixUnit() ||
      (columns <= depth).asConstant() != 1)
    return {};
  int64_t pitch = *depth.asConstant();
  SmallVector<OpFoldResult> sizes =
      getAsIndexOpFoldResult(b.getContext(), {slots, pitch});
  SmallVector<OpFoldResult> strides =
      getAsIndexOpFoldResult(b.getContext(), {pitch, 1});
  return Buffer({b, memref::ReinterpretCastOp::create(
                        b, keys.memory.memref.value(),
                        OpFoldResult(keys.first.value()), sizes, strides)});
}

ValueWords PackedOperands::packValues(const Keys &tile,
                                      const KeyWords &keys) const {
  // The greatest magnitude, as an integer so that NaN counts.
  int64_t perWord = format.elements();
  Type integer = b.getIntegerType(32 / perWord);
  Expr greatest = bitcast(floatVector(b, lanes, 0), integer);
  Buffer view = viewValues(keys);
  bool copies = !view.memref.value();
  // A pass only for the bounds costs more than a shift, but a mask needs them.
  Expr count =
      copies || task.hasScore ? tile.count : select(tile.masked, tile.count, 0);

  auto pack = [&](const auto &matrix, function_ref<ValueRow(Expr)> rowAt) {
    forLoop(b, 0, count, perWord, {greatest}, [&](Expr slot) {
      SmallVector<ValueRow> rows;
      for (int64_t i = 0; i < perWord; ++i)
        rows.push_back(rowAt(min(slot + i, tile.count - 1)));
      Expr word = slot / perWord;
      matrix.forEachColumn(lanes, {greatest}, [&](Expr column) {
        Expr words = loadValueWords(tile, rows, slot, column);
        if (copies)
          values.store(words, {word, column});
        greatest = max(greatest, format.magnitudes(words));
      });
      if (copies)
        forLoop(b, roundUp(matrix.width, lanes), columns, lanes, {},
                [&](Expr column) {
                  values.store(floatVector(b, lanes, 0), {word, column});
                });
    });
  };
  if (task.hasValueInKey)
    pack(task.value.assumeRegular(), [&](Expr slot) -> ValueRow {
      return [&, first = keys.first + slot * depth](Expr column) {
        return bitcast(
            keys.memory.load({first + column / perWord}, lanes / perWord),
            format.elementType());
      };
    });
  else if (auto computed = ComputedRows::of(task, kValue))
    computed->branchOnStride(
        tile.begin, {greatest}, [&](const ComputedRows &rows) {
          pack(rows, [&](Expr slot) -> ValueRow {
            return [&, line = rows.lineOf(tile.at(slot))](Expr column) {
              return rows.load(line, column, lanes);
            };
          });
        });
  else
    task.value.branchOnStride({greatest}, [&](const Matrix &value) {
      pack(value, [&](Expr slot) -> ValueRow {
        return [&,
                row = task.operands.valueOffset(tile.at(slot))](Expr column) {
          return bitcast(value.loadBits(row, column, lanes), value.elementType);
        };
      });
    });

  auto isBelow = [&](int64_t exponent) {
    return allOf(greatest < ((127 + exponent) << 23));
  };
  Expr isFinite = allOf(format.isFinite(greatest));
  if (task.kernel.isMatrixUnit())
    transposeValues(tile, isFinite);
  Buffer words = copies ? values : view;
  if (!task.hasWholeShifts)
    return {words, isFinite, {}};
  return {words, isFinite,
          isBelow(moderateExponent) & !isBelow(-moderateExponent)};
}

void PackedOperands::transposeValues(const Keys &tile, Expr isFinite) const {
  Expr words = ceilDiv(tile.count, format.elements());
  forLoop(b, words, roundUp(words, lanes), 1, {}, [&](Expr word) {
    forLoop(b, 0, columns, lanes, {}, [&](Expr column) {
      values.store(floatVector(b, lanes, 0), {word, column});
    });
  });
  forLoop(b, 0, words, lanes, {}, [&](Expr word) {
    forLoop(b, 0, columns, lanes, {}, [&](Expr column) {
      transposeSquare(
          lanes,
          [&](int64_t i) { return values.load({word + i, column}, lanes); },
          [&](int64_t i, Expr x) {
            transposedValues.store(x, {column + i, word});
          });
    });
    forLoop(b, 0, select(isFinite, 0, columns), 1, {}, [&](Expr column) {
      Expr x = transposedValues.load({column, word}, lanes);
      Expr isLeftOut = !format.isFinite(format.magnitudes(x));
      transposedValues.store(format.drop(x, isLeftOut), {column, word});
    });
  });
}

void PackedOperands::unpackOutputs(Expr group, Expr factors) const {
  Expr width = task.output.width, first = group * lanes;
  auto transpose =
      [&](function_ref<void(Expr, int64_t lane, Expr column)> put) {
        forLoop(b, 0, width, lanes, {}, [&](Expr column) {
          transposeSquare(
              lanes,
              [&](int64_t i) {
                return outputs.load({group, column + i, 0}, lanes) * factors;
              },
              [&](int64_t i, Expr x) { put(x, i, column); });
        });
      };
  // Spare lanes repeat the last row, and so store it again.
  auto inPlace = [&](const Matrix &output) {
    Exprs rows;
    for (int64_t lane = 0; lane < lanes; ++lane)
      rows.push_back(task.outputRow(first + lane));
    transpose([&](Expr x, int64_t lane, Expr column) {
      output.store(x, rows[lane], column);
    });
  };
  bool hasEpilogue = !task.op.getEpilogue().empty();
  auto staged = [&](const Matrix &whole) {
    transpose([&](Expr x, int64_t lane, Expr column) {
      staging.store(x, {lane, column});
    });
    Expr count = min(task.rows - first, lanes);
    if (hasEpilogue)
      forLoop(b, 0, count, 1, {}, [&](Expr lane) {
        applyEpilogue(task.epilogue, {staging, lane, width, lanes},
                      task.coordinatesOf(first + lane));
      });
    whole.branchOnStride({}, [&](const Matrix &output) {
      forLoop(b, 0, count, 1, {}, [&](Expr lane) {
        Expr row = task.outputRow(first + lane);
        output.forEachColumn(lanes, {}, [&](Expr column) {
          output.store(staging.load({lane, column}, lanes), row, column);
        });
      });
    });
  };
  if (hasEpilogue)
    staged(task.output);
  else
    task.output.branchOnRegularity(lanes, inPlace, staged);
}

} // namespace attn::cpu
