// The `dots` key loop, for a few queries.
//
// Too few queries to fill a vector, and too little work for each key to pay for
// a copy: K and V are read in place, once, with their width along the lanes.
// The loop is bound by memory, so it keeps asking for the next tile.

#include "lib/Backend/CPU/Attention/TermTable.h"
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

/// One row's scores, with keys along the lanes. Its level fills a vector, and
/// its total stays spread over one.
class ScoreRow : public ScoreTile {
public:
  /// The scores, and then the weights, replace the first of `products`.
  ScoreRow(const Task &task, ArrayRef<Buffer> products, const TermTable &terms,
           Expr row, const Keys &keys)
      : task(task), b(task.b), lanes(task.simd.lanes), products(products),
        scores(products.front()), terms(terms), row(row), keys(keys),
        top(floatVector(b, lanes, hiddenScore)),
        coordinates(task.coordinatesOf(row)) {}

  /// Returns the reduction of the tile's terms, if the op has one.
  Expr applyScoreAndMask() {
    Reducer reducer = task.normalizer->reducer;
    Expr reduced = floatVector(b, lanes, reducer.identity());
    IRMapping known = recall(task.op.getScore());
    forLoop(b, 0, keys.count, lanes, {top, reduced}, [&](Expr slot) {
      KeyLanesReader reader = readerAt(slot);
      Expr key = reader.firstKey + laneNumbers(b, lanes);
      Exprs own = llvm::map_to_vector<4>(products, [&](const Buffer &segment) {
        return segment.load({row, slot}, lanes);
      });
      Score score = inlineScore(task.op, own, coordinates, key, reader, known);
      auto hideUnless = [&](Expr visible) {
        score.value =
            select(visible, score.value, task.normalizer->hiddenScore);
        if (score.term)
          *score.term = select(visible, *score.term, reducer.identity());
      };
      hideUnless(key < keys.begin + keys.count.toI32());
      ifThen(keys.masked, {score}, [&] {
        hideUnless(inlineMask(task.op, coordinates, key, reader));
      });
      scores.store(score.value, {row, slot});
      top = higher(top, score.value);
      if (score.term)
        reduced = reducer(reduced, *score.term);
    });
    return reduced;
  }

  Rows maxOfRows(const Rows &floor) override {
    return {higher(floor.front(), highestEverywhere(top))};
  }

  Rows weighAndSum(const Rows &sums,
                   function_ref<Expr(Expr, size_t)> weigh) override {
    Expr added = floatVector(b, lanes, 0);
    IRMapping known = recall(task.op.getWeight());
    forLoop(b, 0, keys.count, lanes, {added}, [&](Expr slot) {
      Expr weights = weigh(scores.load({row, slot}, lanes), 0);
      KeyLanesReader reader = readerAt(slot);
      scores.store(inlineWeight(task.op, weights, coordinates,
                                reader.firstKey + laneNumbers(b, lanes), reader,
                                known),
                   {row, slot});
      added = added + weights;
    });
    return {sums.front() + added};
  }

private:
  KeyLanesReader readerAt(Expr slot) const {
    return {keys.begin + slot.toI32(), lanes};
  }

  IRMapping recall(Region &region) const {
    IRMapping known;
    terms.recall(known, region, row);
    return known;
  }

  const Task &task;
  Builder &b;
  int64_t lanes;
  ArrayRef<Buffer> products;
  const Buffer &scores;
  const TermTable &terms;
  Expr row;
  Keys keys;
  Expr top;
  Exprs coordinates;
};

class DotsLoop {
public:
  explicit DotsLoop(const Task &task)
      : task(task), b(task.b), lanes(task.simd.lanes),
        span(task.simd.registers / 8), keyRows(task, task.key),
        valueRows(task, task.value), rowTerms(TermTable::ofRows(task)) {
    auto perRow = [&](Term size) {
      return Buffer::scratch(b, b.getF32Type(),
                             {task.schedule.getQueryTile(), size});
    };
    queries = perRow(roundUp(task.key.width, lanes));
    outputs = perRow(roundUp(task.value.width, lanes));
    while (products.size() < task.segments.size())
      products.push_back(
          perRow(llvm::alignTo(task.schedule.getKeyTile(), lanes)));
    level = perRow(lanes);
    total = perRow(lanes);
    rescale = perRow(lanes);
  }

  void emit() const {
    forEachRow([&](Expr row) { start(row); });

    task.forEachStep([&](const Step &step) {
      ifThen(step.isFirst, {}, [&] { locate(step.keys, step.number); });
      locate(step.next, step.number + 1);
      touch(task.keysAt(step.number + touchDistance));
      keyRows.makeRegular(step.number);
      if (task.readsValues)
        valueRows.makeRegular(step.number);
      rowTerms.fillRows(step);

      forEachBlock(
          [&](Expr row, int64_t rows) { multiplyKeys(row, rows, step); });
      forEachRow([&](Expr row) { weigh(row, step.keys); });
      if (task.readsValues)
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

  RowState loadState(Expr row) const {
    return {{level.load({row, 0}, lanes)}, {total.load({row, 0}, lanes)}};
  }

  void storeState(const RowState &state, Expr row) const {
    level.store(state.level.front(), {row, 0});
    total.store(state.total.front(), {row, 0});
  }

  void start(Expr row) const {
    Expr zeros = floatVector(b, lanes, 0), from = task.queryRow(row);
    forLoop(b, 0, task.query.width, lanes, {}, [&](Expr column) {
      queries.store(task.query.load(from, column) * task.scale, {row, column});
    });
    forLoop(b, 0, task.value.width, lanes, {},
            [&](Expr column) { outputs.store(zeros, {row, column}); });
    storeState(task.normalizer->init(b, zeros.type(), 1), row);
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
      for (auto [segment, dots] : llvm::zip_equal(task.segments, products)) {
        RegisterTile tile(b, rows, span, lanes);
        tile.accumulate(
            segment.begin / lanes * lanes, segment.end, lanes,
            [&](int64_t i, Expr column) {
              return keepSegment(queries.load({first + i, column}, lanes),
                                 column, segment);
            },
            [&](int64_t i, Expr column) {
              if (i == 0)
                keyRows.prefetch(step.number, loaded + column / lanes * span,
                                 span);
              return keepSegment(keyRows.load(starts[i], column), column,
                                 segment);
            },
            [](Expr query, Expr key, Expr sum) {
              return fma(query, key, sum);
            });
        storeDots(tile.sums, dots, first, slot);
      }
    });
  }

  /// Zeros the lanes that belong to other segments.
  Expr keepSegment(Expr vector, Expr column, const Segment &segment) const {
    if (!task.op.getSegments() ||
        ((segment.begin | segment.end) % lanes).asConstant() == 0)
      return vector;
    Expr channels = laneNumbers(b, lanes) + column.toI32();
    Expr isInside = channels >= segment.begin.toI32();
    return select(isInside & (channels < segment.end.toI32()), vector, 0);
  }

  /// Adds up the lanes of each of `sums`, as many rows at once as fit a vector.
  void storeDots(ArrayRef<Expr> sums, const Buffer &to, Expr row,
                 Expr slot) const {
    while (!sums.empty()) {
      int64_t count = llvm::bit_floor(std::min<size_t>(sums.size(), lanes));
      Expr dots = sumEach(sums.take_front(count));
      for (int64_t i = 0; i < count; i += span, row = row + 1)
        to.store(slice(dots, i, span), {row, slot});
      sums = sums.drop_front(count);
    }
  }

  void weigh(Expr row, const Keys &keys) const {
    ScoreRow tile(task, products, rowTerms, row, keys);
    Expr reduced = tile.applyScoreAndMask();
    RowState state = loadState(row);
    if (task.op.getReduction())
      state.total[0] = task.normalizer->reducer(state.total[0], reduced);
    rescale.store(task.normalizer->step(tile, state).front(), {row, 0});
    storeState(state, row);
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
        [&](int64_t i, Expr slot) {
          return products.front().load({first + i, slot});
        },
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
    RowState state = loadState(row);
    state.total[0] =
        task.normalizer->reducer.kind == RowReduction::Sum
            ? laneOf(sumEach(state.total), 0)
            : reduce(vector::CombiningKind::MAXIMUMF, state.total[0]);
    Expr factor = task.normalizer->finish(state).front();
    auto forEachVector = [&](function_ref<void(Expr, Expr column)> body) {
      forLoop(b, 0, task.output.width, lanes, {}, [&](Expr column) {
        body(outputs.load({row, column}, lanes) * factor, column);
      });
    };
    Exprs coordinates = task.coordinatesOf(row);
    if (!task.op.getEpilogue().empty()) {
      forEachVector(
          [&](Expr x, Expr column) { outputs.store(x, {row, column}); });
      factor = factor.like(1);
      applyEpilogue(task.epilogue, {outputs, row, task.output.width, lanes},
                    coordinates);
    }
    Expr to = task.outputRow(row);
    forEachVector(
        [&](Expr x, Expr column) { task.output.store(x, to, column); });
    task.storeStatistics(row, laneOf(state.level[0], 0), state.total[0]);
  }

  const Task &task;
  Builder &b;
  int64_t lanes;
  /// The keys, or vectors of V, across a register tile.
  int64_t span;
  TileRows keyRows, valueRows;
  TermTable rowTerms;
  /// Each is [row][…].
  Buffer queries, outputs, level, total, rescale;
  /// Likewise for each segment. The first become the weights.
  SmallVector<Buffer> products;
};

} // namespace

void emitDotsLoop(const Task &task) { DotsLoop(task).emit(); }

} // namespace attn::cpu
