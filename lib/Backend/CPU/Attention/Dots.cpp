// The `dots` key loop, for a few queries.
//
// Too few queries to fill a vector, and too little work for each key to pay for
// a copy: K and V are read in place, once, with their width along the lanes.
// The loop is bound by memory, so it keeps asking for the next tile.

#include "lib/Backend/CPU/Attention/Task.h"
#include "lib/Backend/CPU/FinishRow.h"
#include "lib/Backend/CPU/RegisterTile.h"
#include "lib/Backend/CPU/Tables.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// How many tiles ahead memory is first touched.
constexpr int64_t touchDistance = 4;

/// The current and the next tile of K or of V, as rows of whole, contiguous
/// vectors. Only rows that are not like that in memory are copied.
class TileRows {
public:
  TileRows(const Task &task, const Matrix &matrix)
      : b(task.b), matrix(matrix), lanes(task.simd.lanes),
        slots(llvm::alignTo(task.schedule.getKeyTile(), lanes)),
        pitch(roundUp(matrix.width, lanes)), inPlace(matrix.isRegular()),
        offsets(Buffer::scratch(b, b.getIndexType(), {2, slots})),
        copy(Buffer::scratch(b, matrix.elementType, {pitch * slots})) {
    Expr flatCopy(b, Strided(b, copy.memref).flat());
    memory = Buffer(select(inPlace, matrix.flat.memref, flatCopy));
  }

  void setRow(Expr step, Expr slot, Expr offset) const {
    offsets.store(offset, {step % 2, slot});
  }

  Expr rowOf(Expr step, Expr slot) const {
    return offsets.load({step % 2, slot});
  }

  void makeRegular(Expr step) const {
    ifThen(!inPlace, {}, [&] {
      forLoop(b, 0, slots, 1, {}, [&](Expr slot) {
        Expr from = rowOf(step, slot), to = slot * pitch;
        setRow(step, slot, to);
        forLoop(b, 0, matrix.width, lanes, {}, [&](Expr column) {
          Expr bits = matrix.loadBits(from, column, lanes);
          copy.store(bitcast(bits, matrix.elementType), {to + column});
        });
      });
    });
  }

  Expr load(Expr row, Expr column) const {
    return memory.load({row + column}, lanes).toF32();
  }

  /// Asks for `count` vectors of the tile after `step`, from the `first` in the
  /// order of memory. One request for each load keeps memory evenly busy.
  void prefetch(Expr step, Expr first, int64_t count) const {
    int64_t bits = lanes * matrix.elementType.getIntOrFloatBitWidth();
    Expr perRow = vectorsPerRow().toI32();
    for (int64_t i = 0; i < count; i += cacheLineBits / bits) {
      Expr vector = first.toI32() + i;
      Expr row = rowOf(step + 1, vector / perRow);
      matrix.flat.prefetch({row + (vector % perRow * lanes).toIndex()});
    }
  }

  Expr vectorsPerRow() const { return pitch / lanes; }

private:
  Builder &b;
  const Matrix &matrix;
  int64_t lanes, slots;
  Expr pitch, inPlace;
  Buffer offsets, copy, memory;
};

/// One row's scores, with keys along the lanes. Its highest score fills a
/// vector, and its sum stays spread over one.
class ScoreRow : public ScoreTile {
public:
  ScoreRow(const Task &task, const Buffer &scores, Expr row, const Keys &keys)
      : task(task), b(task.b), lanes(task.simd.lanes), scores(scores), row(row),
        keys(keys), top(floatVector(b, lanes, hiddenScore)) {}

  void applyScoreAndMask() {
    Exprs coordinates = task.coordinatesOf(row);
    forLoop(b, 0, keys.count, lanes, {top}, [&](Expr slot) {
      Expr first = keys.begin + slot.toI32();
      Expr key = first + laneNumbers(b, lanes);
      KeyLanesReader reader{first, lanes};
      Expr score = inlineScore(task.op, scores.load({row, slot}, lanes),
                               coordinates, key, reader);
      score = select(key < keys.begin + keys.count.toI32(), score, task.hidden);
      ifThen(keys.masked, {score}, [&] {
        score = select(inlineMask(task.op, coordinates, key, reader), score,
                       task.hidden);
      });
      scores.store(score, {row, slot});
      top = higher(top, score);
    });
  }

  Rows maxOfRows(const Rows &floor) override {
    return {higher(floor.front(), highestEverywhere(top))};
  }

  Rows weighAndSum(const Rows &sums,
                   function_ref<Expr(Expr, size_t)> weigh) override {
    Expr added = floatVector(b, lanes, 0);
    forLoop(b, 0, keys.count, lanes, {added}, [&](Expr slot) {
      Expr weights = weigh(scores.load({row, slot}, lanes), 0);
      scores.store(weights, {row, slot});
      added = added + weights;
    });
    return {sums.front() + added};
  }

private:
  const Task &task;
  Builder &b;
  int64_t lanes;
  const Buffer &scores;
  Expr row;
  Keys keys;
  Expr top;
};

class DotsLoop {
public:
  explicit DotsLoop(const Task &task)
      : task(task), b(task.b), lanes(task.simd.lanes),
        span(task.simd.registers / 8), keyRows(task, task.key),
        valueRows(task, task.value) {
    auto perRow = [&](Term size) {
      return Buffer::scratch(b, b.getF32Type(),
                             {task.schedule.getQueryTile(), size});
    };
    queries = perRow(roundUp(task.key.width, lanes));
    outputs = perRow(roundUp(task.value.width, lanes));
    scores = perRow(llvm::alignTo(task.schedule.getKeyTile(), lanes));
    highest = perRow(lanes);
    sum = perRow(lanes);
    rescale = perRow(lanes);
  }

  void emit() const {
    Normalizer normalizer = task.normalizer(b.getF32Type());
    forEachRow([&](Expr row) { start(row); });

    task.forEachStep([&](const Step &step) {
      ifThen(step.isFirst, {}, [&] { locate(step.keys, step.number); });
      locate(step.next, step.number + 1);
      touch(task.keysAt(step.number + touchDistance));
      keyRows.makeRegular(step.number);
      valueRows.makeRegular(step.number);

      forEachBlock(
          [&](Expr row, int64_t rows) { multiplyKeys(row, rows, step); });
      forEachRow([&](Expr row) {
        ScoreRow tile(task, scores, row, step.keys);
        tile.applyScoreAndMask();
        SoftmaxState state = loadState(row);
        rescale.store(normalizer.step(tile, state).front(), {row, 0});
        storeState(state, row);
      });
      forEachBlock(
          [&](Expr row, int64_t rows) { multiplyValues(row, rows, step); });
    });

    forEachRow([&](Expr row) { finish(row); });
  }

private:
  void forEachRow(function_ref<void(Expr)> body) const {
    forLoop(b, 0, task.rows, 1, {}, body);
  }

  /// Rows in blocks that share each load of K and V, then the rest one by one.
  void forEachBlock(function_ref<void(Expr first, int64_t rows)> body) const {
    int64_t rows = task.schedule.getRegisterRows();
    Expr whole = task.rows / rows * rows;
    forLoop(b, 0, whole, rows, {}, [&](Expr row) { body(row, rows); });
    if (rows > 1)
      forLoop(b, whole, task.rows, 1, {}, [&](Expr row) { body(row, 1); });
  }

  SoftmaxState loadState(Expr row) const {
    return {{highest.load({row, 0}, lanes)}, {sum.load({row, 0}, lanes)}};
  }

  void storeState(const SoftmaxState &state, Expr row) const {
    highest.store(state.highest.front(), {row, 0});
    sum.store(state.sum.front(), {row, 0});
  }

  void start(Expr row) const {
    Expr zeros = floatVector(b, lanes, 0), from = task.queryRow(row);
    forLoop(b, 0, task.query.width, lanes, {}, [&](Expr column) {
      queries.store(task.query.load(from, column) * task.scale, {row, column});
    });
    forLoop(b, 0, task.value.width, lanes, {},
            [&](Expr column) { outputs.store(zeros, {row, column}); });
    storeState(Normalizer::init(b, zeros.type(), 1), row);
  }

  /// Finds the rows of a step, reading a page table once for each page.
  void locate(const Keys &keys, Expr step) const {
    const Operands &operands = task.operands;
    Expr left = i32Constant(b, 0);
    Expr keyRow = indexConstant(b, 0), valueRow = keyRow;
    Carried cursor(left, keyRow, valueRow);
    int64_t slots = llvm::alignTo(task.schedule.getKeyTile(), lanes);
    forLoop(b, 0, slots, 1, cursor, [&](Expr slot) {
      ifThen((left > 1) & (slot < keys.count), cursor,
             [&] {
               left = left - 1;
               keyRow = keyRow + operands.key.rowStride();
               valueRow = valueRow + operands.value.rowStride();
             },
             [&] {
               Expr key = keys.at(slot);
               left = operands.evenlySpacedKeys(key);
               keyRow = operands.keyOffset(key);
               valueRow = operands.valueOffset(key);
             });
      keyRows.setRow(step, slot, keyRow);
      valueRows.setRow(step, slot, valueRow);
    });
  }

  /// Asks for a few lines of a tile further on, about one in each 4 KiB. This
  /// starts the address translation, and the hardware's own prefetcher.
  void touch(const Keys &keys) const {
    for (int64_t slot : {0U, task.schedule.getKeyTile() / 2}) {
      Expr key = keys.at(indexConstant(b, slot));
      task.key.flat.prefetch({task.operands.keyOffset(key)});
      task.value.flat.prefetch({task.operands.valueOffset(key)});
    }
  }

  void multiplyKeys(Expr first, int64_t rows, const Step &step) const {
    forLoop(b, 0, roundUp(step.keys.count, lanes), span, {}, [&](Expr slot) {
      Exprs starts;
      for (int64_t i = 0; i < span; ++i)
        starts.push_back(keyRows.rowOf(step.number, slot + i));
      Expr loaded = slot * keyRows.vectorsPerRow();
      RegisterTile tile(b, rows, span, lanes);
      tile.accumulate(
          0, task.key.width, lanes,
          [&](int64_t i, Expr column) {
            return queries.load({first + i, column}, lanes);
          },
          [&](int64_t i, Expr column) {
            if (i == 0)
              keyRows.prefetch(step.number, loaded + column / lanes * span,
                               span);
            return keyRows.load(starts[i], column);
          },
          [](Expr query, Expr key, Expr sum) { return fma(query, key, sum); });
      storeDots(tile.sums, first, slot);
    });
  }

  /// Adds up the lanes of each of `sums`, as many rows at once as fit a vector.
  void storeDots(ArrayRef<Expr> sums, Expr row, Expr slot) const {
    while (!sums.empty()) {
      int64_t count = llvm::bit_floor(std::min<size_t>(sums.size(), lanes));
      Expr dots = sumEach(sums.take_front(count));
      for (int64_t i = 0; i < count; i += span, row = row + 1)
        scores.store(slice(dots, i, span), {row, slot});
      sums = sums.drop_front(count);
    }
  }

  void multiplyValues(Expr first, int64_t rows, const Step &step) const {
    auto multiply = [&](RegisterTile::MultiplyAdd multiplyAdd) {
      Expr width = roundUp(task.value.width, lanes);
      Expr whole = width / (span * lanes) * (span * lanes);
      forLoop(b, 0, whole, span * lanes, {}, [&](Expr column) {
        addValues(first, rows, column, span, step, multiplyAdd);
      });
      forLoop(b, whole, width, lanes, {}, [&](Expr column) {
        addValues(first, rows, column, 1, step, multiplyAdd);
      });
    };
    ifThen(
        task.hasScore ? step.keys.masked.like(1) : step.keys.masked, {},
        [&] {
          // A NaN in V must not reach the rows that cannot see it.
          multiply([](Expr weight, Expr value, Expr sum) {
            return select(equal(weight, 0), sum, fma(weight, value, sum));
          });
        },
        [&] {
          multiply([](Expr weight, Expr value, Expr sum) {
            return fma(weight, value, sum);
          });
        });
  }

  void addValues(Expr first, int64_t rows, Expr column, int64_t vectors,
                 const Step &step,
                 RegisterTile::MultiplyAdd multiplyAdd) const {
    Expr loaded = column / lanes * step.keys.count;
    RegisterTile tile(b, rows, vectors, lanes);
    tile.accumulate(
        0, step.keys.count, 1,
        [&](int64_t i, Expr slot) { return scores.load({first + i, slot}); },
        [&](int64_t i, Expr slot) {
          if (i == 0)
            valueRows.prefetch(step.number, loaded + slot * vectors, vectors);
          return valueRows.load(valueRows.rowOf(step.number, slot),
                                column + i * lanes);
        },
        multiplyAdd);
    tile.forEach([&](int64_t i, int64_t vector, Expr added) {
      SmallVector<Term> at = {first + i, column + vector * lanes};
      Expr factor = rescale.load({first + i, 0}, lanes);
      outputs.store(fma(outputs.load(at, lanes), factor, added), at);
    });
  }

  void finish(Expr row) const {
    SoftmaxState state = loadState(row);
    state.sum.front() = laneOf(sumEach(state.sum), 0);
    Expr factor = task.normalizer(b.getF32Type()).finish(state).front();
    applyEpilogue(task.epilogue, {outputs, row, task.output.width, lanes},
                  task.coordinatesOf(row));
    Expr to = task.outputRow(row);
    forLoop(b, 0, task.output.width, lanes, {}, [&](Expr column) {
      task.output.store(outputs.load({row, column}, lanes) * factor, to,
                        column);
    });
    task.storeStatistics(row, laneOf(state.highest.front(), 0),
                         state.sum.front());
  }

  const Task &task;
  Builder &b;
  int64_t lanes;
  /// The keys, or vectors of V, across a register tile.
  int64_t span;
  TileRows keyRows, valueRows;
  /// Each is [row][…].
  Buffer queries, outputs, scores, highest, sum, rescale;
};

} // namespace

void emitDotsLoop(const Task &task) { DotsLoop(task).emit(); }

} // namespace attn::cpu
