// Retention's chunkwise and recurrent forms. Common/Chunks.h has the equations.
//
// The columns of V lie along the lanes. The state, V and the output then all
// keep their order in memory, and a finished row is ready for its norm. Only K
// is transposed, for the small product Q Kᵀ.

#include "lib/Backend/CPU/Recurrence/Chunks.h"

#include "lib/Backend/CPU/FinishRow.h"
#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/CPU/RegisterTile.h"
#include "lib/Backend/Shared/Chunks.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Every chunk is padded with zeros to a multiple of this many slots.
constexpr int64_t slotBlock = 16;

Expr multiplyAdd(Expr left, Expr right, Expr sum) {
  return fma(left, right, sum);
}

/// The vectors across a register tile: the most that leave no padding.
int64_t chooseSpan(Expr width, const Simd &simd) {
  int64_t span = simd.registers == 32 ? 4 : 3;
  if (std::optional<int64_t> known = width.asConstant())
    while (llvm::divideCeil(*known, simd.lanes) % span != 0)
      --span;
  return span;
}

/// What both forms do with their operands.
class RetentionTask {
protected:
  RetentionTask(Builder &b, ChunksOp op, const Simd &simd)
      : b(b), simd(simd), lanes(simd.lanes), operands(b, op),
        keyWidth(operands.key.sizes[1]), valueWidth(operands.value.sizes[1]),
        span(chooseSpan(valueWidth, simd)),
        columns(roundUp(valueWidth, span * lanes)),
        zeros(floatVector(b, lanes, 0)) {}

  Buffer scratch(Term rows, Term width) const {
    return Buffer::scratch(b, b.getF32Type(), {rows, width});
  }

  /// Fills `count` rows of `to`, `width` long, from those of `from` that start
  /// at `first`. What `exists` denies becomes zeros.
  void pack(const Strided &from, Expr first, Term count, const Buffer &to,
            Expr width, function_ref<Expr(Expr slot)> exists,
            double scale = 1) const {
    Matrix(from, simd).branchOnStride({}, [&](const Matrix &matrix) {
      forLoop(b, 0, count, 1, {}, [&](Expr slot) {
        Expr filled = indexConstant(b, 0);
        ifThen(exists(slot), filled, [&] {
          Expr row = from.offsetOf(first + slot);
          matrix.forEachColumn(lanes, {}, [&](Expr column) {
            to.store(matrix.load(row, column) * scale, {slot, column});
          });
          filled = roundUp(matrix.width, lanes);
        });
        forLoop(b, filled, width, lanes, {},
                [&](Expr column) { to.store(zeros, {slot, column}); });
      });
    });
  }

  void unpack(const Buffer &from, Expr slot, const Strided &to,
              Expr row) const {
    Matrix(to, simd).branchOnStride({}, [&](const Matrix &matrix) {
      Expr start = to.offsetOf(row);
      matrix.forEachColumn(lanes, {}, [&](Expr column) {
        matrix.store(from.load({slot, column}, lanes), start, column);
      });
    });
  }

  void finishRow(const Buffer &outputs, Expr slot, Expr position) const {
    Exprs coordinates = operands.coordinatesAt(position);
    applyEpilogue(operands.epilogue, {outputs, slot, valueWidth, lanes},
                  coordinates);
    unpack(outputs, slot, *operands.output, coordinates.back());
  }

  Builder &b;
  Simd simd;
  int64_t lanes;
  ChunkOperands operands;
  Expr keyWidth, valueWidth;
  int64_t span;
  /// V's width, padded to whole register tiles.
  Expr columns;
  Expr zeros;
};

/// One token is bound by memory, so the state streams from the caller's input
/// to the caller's output with no copy between.
class RecurrentStep : RetentionTask {
public:
  RecurrentStep(Builder &b, ChunksOp op, const Simd &simd)
      : RetentionTask(b, op, simd) {}

  void emit() const {
    Expr depth = roundUp(keyWidth, lanes), zero = indexConstant(b, 0);
    Buffer query = scratch(1, depth), key = scratch(1, depth);
    Buffer value = scratch(1, columns), output = scratch(1, columns);
    auto always = [&](Expr) { return constant(b, b.getI1Type(), 1); };
    pack(operands.query, zero, 1, query, depth, always);
    pack(operands.key, zero, 1, key, depth, always, operands.scale);
    pack(operands.value, zero, 1, value, columns, always);
    forLoop(b, 0, columns, lanes, {},
            [&](Expr column) { output.store(zeros, {0, column}); });

    Expr gamma = operands.power(indexConstant(b, 1));
    Matrix before(operands.initial, simd), after(operands.final, simd);
    forLoop(b, 0, keyWidth, 1, {}, [&](Expr row) {
      Expr q = query.load({0, row}), k = key.load({0, row});
      Expr from = operands.initial.offsetOf(row);
      Expr to = operands.final.offsetOf(row);
      forLoop(b, 0, valueWidth, lanes, {}, [&](Expr column) {
        Expr state = value.load({0, column}, lanes) * k;
        ifThen(operands.hasInitial, state,
               [&] { state = fma(before.load(from, column), gamma, state); });
        ifThen(operands.hasFinal, {}, [&] { after.store(state, to, column); });
        output.store(fma(state, q, output.load({0, column}, lanes)),
                     {0, column});
      });
    });
    finishRow(output, zero, zero);
  }
};

class ChunkLoop : RetentionTask {
public:
  ChunkLoop(Builder &b, ChunksOp op, const Simd &simd)
      : RetentionTask(b, op, simd), chunk(op.getChunk()),
        tileRows(simd.registers >= 8 * span + 4 && lanes >= 8 ? 8 : 4),
        depth(roundUp(keyWidth, lanes)), state(scratch(depth, columns)),
        keys(scratch(chunk, depth)), values(scratch(chunk, columns)),
        powers(scratch(1, 2 * chunk + 1)) {
    if (!operands.output)
      return;
    queries = scratch(chunk, depth);
    transposedKeys = scratch(depth, chunk);
    scores = scratch(chunk, chunk);
    outputs = scratch(tileRows, columns);
  }

  void emit() const {
    tabulatePowers();
    pack(operands.initial, indexConstant(b, 0), depth, state, columns,
         [&](Expr row) { return operands.hasInitial & (row < keyWidth); });

    forLoop(b, operands.begin, operands.end, chunk, {}, [&](Expr first) {
      Expr count = min(operands.end - first, chunk);
      packKeysAndValues(first, count);
      if (operands.output)
        ifThen(first + count > operands.offset, {}, [&] {
          packQueries(first, count);
          computeScores(count);
          computeOutputs(first, count);
        });
      ifThen(operands.hasFinal | (first + count < operands.end), {},
             [&] { updateState(first, count); });
    });

    ifThen(operands.hasFinal, {}, [&] {
      forLoop(b, 0, keyWidth, 1, {},
              [&](Expr row) { unpack(state, row, operands.final, row); });
    });
  }

private:
  /// γ^age lies at `chunk` − age, so that a row of D is consecutive.
  void tabulatePowers() const {
    forLoop(b, 0, 2 * chunk + 1, 1, {},
            [&](Expr at) { powers.store(f32Constant(b, 0), {0, at}); });
    Expr oldest = min(operands.end - operands.begin, chunk);
    forLoop(b, 0, oldest + 1, 1, {}, [&](Expr age) {
      Expr power = operands.power(age);
      // Denormals would make the products many times slower.
      Expr isTiny = power < 0x1p-100;
      isTiny = isTiny & (power > -0x1p-100);
      powers.store(select(isTiny, 0, power), {0, chunk - age});
    });
  }

  Expr power(Expr age) const { return powers.load({0, chunk - age}); }

  void packKeysAndValues(Expr first, Expr count) const {
    Expr slots = roundUp(count, slotBlock);
    auto exists = [&](Expr slot) { return operands.hasKey(first + slot); };
    pack(operands.key, first, slots, keys, depth, exists, operands.scale);
    pack(operands.value, first, slots, values, columns, exists);
  }

  void packQueries(Expr first, Expr count) const {
    Expr row = first - operands.offset;
    pack(operands.query, row, roundUp(count, slotBlock), queries, depth,
         [&](Expr slot) { return operands.hasQuery(first + slot); });
  }

  /// scores = Q Kᵀ ⊙ D, in the blocks that reach the diagonal.
  void computeScores(Expr count) const {
    int64_t rows = lanes == 16 ? 16 : 8;
    forLoop(b, 0, count, lanes, {}, [&](Expr key) {
      forLoop(b, 0, depth, lanes, {}, [&](Expr column) {
        transposeSquare(
            lanes,
            [&](int64_t i) { return keys.load({key + i, column}, lanes); },
            [&](int64_t i, Expr x) {
              transposedKeys.store(x, {column + i, key});
            });
      });
      forLoop(b, key / rows * rows, count, rows, {}, [&](Expr query) {
        RegisterTile tile(b, rows, 1, lanes);
        tile.accumulate(
            0, keyWidth, 1,
            [&](int64_t i, Expr at) { return queries.load({query + i, at}); },
            [&](int64_t, Expr at) {
              return transposedKeys.load({at, key}, lanes);
            },
            multiplyAdd);
        Expr ahead = laneNumbers(b, lanes) + (key - query).toI32();
        tile.forEach([&](int64_t i, int64_t, Expr dots) {
          Expr decay = powers.load({0, key - query + (chunk - i)}, lanes);
          Expr score = dots * decay;
          scores.store(select(ahead <= i, score, 0), {query + i, key});
        });
      });
    });
  }

  void computeOutputs(Expr first, Expr count) const {
    forLoop(b, 0, count, tileRows, {}, [&](Expr query) {
      forLoop(b, 0, columns, span * lanes, {}, [&](Expr column) {
        RegisterTile tile(b, tileRows, span, lanes);
        addProduct(tile, keyWidth, state, column, [&](int64_t i, Expr at) {
          return queries.load({query + i, at});
        });
        for (auto [i, sum] : llvm::enumerate(tile.sums))
          sum = sum * power(query + (i / span + 1));
        addProduct(tile, query, values, column, [&](int64_t i, Expr key) {
          return scores.load({query + i, key});
        });
        addTriangle(tile, query, column);
        tile.forEach([&](int64_t i, int64_t vector, Expr sum) {
          outputs.store(sum, {i, column + vector * lanes});
        });
      });
      forLoop(b, 0, tileRows, 1, {}, [&](Expr slot) {
        Expr position = first + query + slot;
        prefetch(operands.key, position + chunk);
        prefetch(operands.value, position + chunk);
        ifThen(operands.hasQuery(position), {},
               [&] { finishRow(outputs, slot, position); });
      });
    });
  }

  /// Adds the keys of the tile's own rows. A later one is left out, since a
  /// weight of zero would spread a NaN in its V.
  void addTriangle(RegisterTile &tile, Expr query, Expr column) const {
    for (int64_t key = 0; key < tileRows; ++key)
      for (int64_t vector = 0; vector < span; ++vector) {
        Expr value = values.load({query + key, column + vector * lanes}, lanes);
        for (int64_t row = key; row < tileRows; ++row) {
          Expr &sum = tile.sums[row * span + vector];
          sum = fma(scores.load({query + row, query + key}), value, sum);
        }
      }
  }

  void updateState(Expr first, Expr count) const {
    forLoop(b, 0, count, 1, {}, [&](Expr slot) {
      Expr weight = power(count - 1 - slot);
      forLoop(b, 0, depth, lanes, {}, [&](Expr column) {
        keys.store(keys.load({slot, column}, lanes) * weight, {slot, column});
      });
    });
    Expr kept = power(count);
    forLoop(b, 0, keyWidth, tileRows, {}, [&](Expr row) {
      prefetchShare(first + chunk, row);
      forLoop(b, 0, columns, span * lanes, {}, [&](Expr column) {
        RegisterTile tile(b, tileRows, span, lanes);
        addProduct(tile, count, values, column, [&](int64_t i, Expr slot) {
          return keys.load({slot, row + i});
        });
        tile.forEach([&](int64_t i, int64_t vector, Expr sum) {
          SmallVector<Term> at = {row + i, column + vector * lanes};
          state.store(fma(state.load(at, lanes), kept, sum), at);
        });
      });
    });
  }

  /// tile += left · right, over the first `steps` rows of `right`.
  void addProduct(RegisterTile &tile, Expr steps, const Buffer &right,
                  Expr column, RegisterTile::Factor left) const {
    tile.accumulate(
        0, steps, 1, left,
        [&](int64_t vector, Expr step) {
          return right.load({step, column + vector * lanes}, lanes);
        },
        multiplyAdd);
  }

  void prefetch(const Strided &matrix, Expr row) const {
    Matrix(matrix, simd).prefetch(matrix.offsetOf(row));
  }

  /// The blocks of the state's rows divide the next chunk's rows among them.
  void prefetchShare(Expr next, Expr row) const {
    auto slotAt = [&](Expr at) { return min(at * chunk / keyWidth, chunk); };
    Expr begin = slotAt(row);
    forLoop(b, begin, slotAt(row + tileRows), 1, {}, [&](Expr slot) {
      Expr position = next + slot, query = position - operands.offset;
      prefetch(operands.output ? operands.query : operands.key,
               operands.output ? query : position);
      prefetch(operands.output ? *operands.output : operands.value,
               operands.output ? query : position);
    });
  }

  int64_t chunk, tileRows;
  /// K's width, padded to whole vectors.
  Expr depth;
  /// All are f32. `outputs` holds the rows of one register tile.
  Buffer state, keys, values, powers;
  Buffer queries, transposedKeys, scores, outputs;
};

} // namespace

void emitChunks(Builder &b, ChunksOp op, const Simd &simd) {
  if (op.isRecurrent())
    RecurrentStep(b, op, simd).emit();
  else
    ChunkLoop(b, op, simd).emit();
}

} // namespace attn::cpu
