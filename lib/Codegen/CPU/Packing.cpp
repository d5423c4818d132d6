#include "lib/Codegen/CPU/Packing.h"

#include "lib/Codegen/CPU/Epilogue.h"
#include "lib/Codegen/CPU/Shifts.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// An odd number of cache lines, so that a walk down a column uses every set.
Expr pitchFor(Expr words) {
  constexpr int64_t line = 16;
  return (ceilDiv(words, line) | 1) * line;
}

} // namespace

PackedOperands::PackedOperands(const Task &task, Blocking wide, Blocking narrow)
    : format(task.usesPairs), remainingScale(task.usesPairs ? task.scale : 1),
      depth(ceilDiv(task.key.width, format.elements())), task(task), b(task.b),
      lanes(task.simd.lanes), leastSlots(narrow.rows),
      columns(roundUp(max(wide.cover(task.value.width).back().end,
                          narrow.cover(task.value.width).back().end),
                      lanes)) {
  Type word = b.getF32Type();
  int64_t groups = llvm::divideCeil(task.schedule.queryTile, lanes);
  int64_t slots = std::max<int64_t>(task.schedule.keyTile, leastSlots);
  Expr paddedDepth = roundUp(depth, lanes);
  queries = Buffer::scratch(b, word, {groups, paddedDepth, lanes});
  keys = Buffer::scratch(b, word, {slots, paddedDepth});
  values = Buffer::scratch(
      b, word, {llvm::divideCeil(slots, format.elements()), pitchFor(columns)});
  outputs = Buffer::scratch(b, word, {groups, columns, lanes});
  staging = Buffer::scratch(b, word, {lanes, max(paddedDepth, columns)});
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
  task.query.branchOnStride({}, [&](const Matrix &query) {
    forLoop(b, 0, lanes, 1, {}, [&](Expr lane) {
      Expr row = task.queryRow(group * lanes + lane);
      query.forEachColumn(lanes * perWord, {}, [&](Expr column) {
        Expr words = loadWords(query, row, column);
        staging.store(perWord == 1 ? words * task.scale : words,
                      {lane, column / perWord});
      });
    });
  });
  forLoop(b, 0, depth, lanes, {}, [&](Expr word) {
    transposeSquare(
        lanes, [&](int64_t i) { return staging.load({i, word}, lanes); },
        [&](int64_t i, Expr x) { queries.store(x, {group, word + i, 0}); });
  });
}

void PackedOperands::packKeys(const Keys &tile) const {
  int64_t perWord = format.elements();
  task.key.branchOnStride({}, [&](const Matrix &key) {
    // Copies of the last key fill a register tile; they change no maximum.
    forLoop(b, 0, max(tile.count, leastSlots), 1, {}, [&](Expr slot) {
      Expr row = task.operands.keyOffset(tile.at(slot));
      key.forEachColumn(lanes * perWord, {}, [&](Expr column) {
        keys.store(loadWords(key, row, column), {slot, column / perWord});
      });
    });
  });
}

Expr PackedOperands::loadValueWords(const Matrix &value, const Keys &tile,
                                    ArrayRef<Expr> rows, Expr slot,
                                    Expr column) const {
  if (format.elements() == 1)
    return value.load(rows[0], column);
  auto loadHalves = [&](Expr row) {
    return zeroExtend(value.loadBits(row, column, lanes), b.getI32Type());
  };
  Expr low = loadHalves(rows[0]), high = loadHalves(rows[1]) << 16;
  Expr kept = select(slot + 1 < tile.count, i32Constant(b, -1), 0);
  return bitcast(low | (high & kept), b.getF32Type());
}

ValueBounds PackedOperands::packValues(const Keys &tile) const {
  // The greatest magnitude, as an integer so that NaN counts.
  int64_t bits = 32 / format.elements();
  Type integer = b.getIntegerType(bits);
  int64_t magnitude = llvm::maxIntN(bits);
  Expr greatest = bitcast(floatVector(b, lanes, 0), integer);

  auto packWord = [&](const Matrix &value, Expr slot) {
    Exprs rows;
    for (int64_t i = 0; i < format.elements(); ++i)
      rows.push_back(task.operands.valueOffset(tile.at(slot + i)));
    Expr word = slot / format.elements();
    value.forEachColumn(lanes, {greatest}, [&](Expr column) {
      Expr words = loadValueWords(value, tile, rows, slot, column);
      values.store(words, {word, column});
      greatest = max(greatest, bitcast(words, integer) & magnitude);
    });
    forLoop(b, roundUp(value.width, lanes), columns, lanes, {},
            [&](Expr column) {
              values.store(floatVector(b, lanes, 0), {word, column});
            });
  };
  task.value.branchOnStride({greatest}, [&](const Matrix &value) {
    forLoop(b, 0, tile.count, format.elements(), {greatest},
            [&](Expr slot) { packWord(value, slot); });
  });
  auto isBelow = [&](int64_t exponent) {
    return allOf(greatest < ((127 + exponent) << (bits - 9)));
  };
  return {isBelow(128),
          isBelow(moderateExponent) & !isBelow(-moderateExponent)};
}

void PackedOperands::unpackOutputs(Expr group, Expr factors) const {
  Expr width = task.output.width;
  forLoop(b, 0, width, lanes, {}, [&](Expr column) {
    transposeSquare(
        lanes,
        [&](int64_t i) {
          return outputs.load({group, column + i, 0}, lanes) * factors;
        },
        [&](int64_t i, Expr x) { staging.store(x, {i, column}); });
  });
  Expr first = group * lanes;
  if (!task.op.getEpilogue().empty())
    forLoop(b, 0, min(task.rows - first, lanes), 1, {}, [&](Expr lane) {
      applyEpilogue(task.epilogue, {staging, lane, width, lanes},
                    task.coordinatesOf(first + lane));
    });
  task.output.branchOnStride({}, [&](const Matrix &output) {
    forLoop(b, 0, min(task.rows - first, lanes), 1, {}, [&](Expr lane) {
      Expr row = task.outputRow(first + lane);
      output.forEachColumn(lanes, {}, [&](Expr column) {
        output.store(staging.load({lane, column}, lanes), row, column);
      });
    });
  });
}

} // namespace attn::cpu
