// The `dots` key loop, for a few queries.
//
// Too few queries to fill a vector, and too little work for each key to pay for
// a copy: K and V are read in place, once, with their width along the lanes.
// The loop is bound by memory, so it keeps asking for the next tile.

#include "dialect/Loads.h"
#include "lib/Backend/CPU/Attention/KeyStreams.h"
#include "lib/Backend/CPU/Attention/ScoreRow.h"
#include "lib/Backend/CPU/Attention/TileRows.h"
#include "lib/Backend/CPU/FinishRow.h"

#include <numeric>

using namespace mlir;

namespace attn::cpu {
namespace {

/// How many tiles ahead memory is first touched.
constexpr int64_t touchDistance = 2;
/// The keys, and the vectors of V, across the register tile of a single row.
constexpr int64_t keysOfOneRow = 4, valuesOfOneRow = 8;
/// The columns of a computed key that are unrolled, so that they share what
/// their block has in common. More would only spill.
constexpr int64_t computedRun = 32;

/// Rows that share each load of K and V.
struct Block {
  Expr first;
  int64_t rows;
  const TileReader &tile;
};

class DotsLoop {
public:
  explicit DotsLoop(const Task &task)
      : task(task), b(task.b), lanes(task.simd.lanes),
        span(task.simd.registers / 8), streams(task), slots(streams.slots),
        keyRows(task, kKey, slots, task.segments),
        valueRows(task, kValue, slots,
                  Segment{task.value.width.like(0), task.value.width}),
        pitches(task.readsValues ? keyRows.pitch + valueRows.pitch
                                 : keyRows.pitch),
        perProduct(streams.end() / slots / max(task.rows * pitches, 1)),
        rowTerms(TermTable::ofRows(task)) {
    auto perRow = [&](Term size) {
      return Buffer::scratch(b, b.getF32Type(),
                             {task.schedule.getQueryTile(), size});
    };
    queries = perRow(roundUp(task.key.width, lanes));
    outputs = perRow(roundUp(task.value.width, lanes));
    while (products.size() < task.segments.size())
      products.push_back(perRow(slots));
    folded = Buffer::scratch(b, b.getF32Type(),
                             {products.size(), task.schedule.getRegisterRows(),
                              slots / span, lanes});
    level = perRow(lanes);
    total = perRow(lanes);
    rescale = perRow(lanes);
    weightPairs = perRow(slots / 2);
  }

  void emit() const {
    forEachRow([&](Expr row) { start(row); });

    task.forEachStep([&](const Step &step) {
      forEachKeyRow(task, step.keys, slots,
                    [&](Expr slot, Expr key, Expr value) {
                      keyRows.setRow(slot, key);
                      valueRows.setRow(slot, value);
                    });
      streams.aimAt(step.next);
      streams.touch(task.keysAt(step.number + touchDistance));
      rowTerms.fillRows(step);

      keyRows.read(step.keys, [&](const TileReader &tile) {
        forEachBlock(tile,
                     [&](const Block &block) { multiplyKeys(block, step); });
      });
      forEachRow([&](Expr row) { weigh(row, step.keys); });
      auto addTile = [&](const TileReader &tile) {
        scaleWeights(tile, step.keys);
        forEachBlock(tile,
                     [&](const Block &block) { multiplyValues(block, step); });
      };
      if (task.readsValues && keyRows.holdsValues())
        addTile(keyRows.readCopy());
      else if (task.readsValues)
        valueRows.read(step.keys, addTile);
    });

    forEachRow([&](Expr row) { finish(row); });
  }

private:
  void forEachRow(function_ref<void(Expr)> body) const {
    forLoop(b, 0, task.rows, 1, {}, body);
  }

  /// Rows in blocks that share each load of K and V, then the rest one by one.
  void forEachBlock(const TileReader &tile,
                    function_ref<void(const Block &)> body) const {
    int64_t rows = tile.blockRows;
    Expr whole = task.rows / rows * rows;
    forLoop(b, 0, whole, rows, {}, [&](Expr row) { body({row, rows, tile}); });
    if (rows > 1)
      forLoop(b, whole, task.rows, 1, {},
              [&](Expr row) { body({row, 1, tile}); });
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
    // Pairs would lose digits, so their scores are scaled instead.
    if (keyRows.multipliesPairs()) {
      forLoop(b, 0, task.query.width, 2 * lanes, {}, [&](Expr column) {
        Expr pairs = task.query.loadBits(from, column, 2 * lanes);
        queries.store(bitcast(pairs, b.getF32Type()), {row, column / 2});
      });
    } else {
      forLoop(b, 0, task.query.width, lanes, {}, [&](Expr column) {
        queries.store(task.query.load(from, column) * task.scale,
                      {row, column});
      });
      keyRows.unzip(queries, row);
    }
    forLoop(b, 0, task.value.width, lanes, {},
            [&](Expr column) { outputs.store(zeros, {row, column}); });
    storeState(task.normalizer->init(b, zeros.type(), 1), row);
  }

  /// Runs the `parts` of a turn that starts at `position` and loads `vectors`
  /// vectors for a block, with the streams' requests between them.
  void takeTurn(const Block &block, Expr position, int64_t vectors,
                int64_t parts, function_ref<void(int64_t part)> body) const {
    int64_t elements = vectors * lanes;
    int64_t rounds =
        llvm::divideCeil(vectors * block.tile.vectorBits,
                         std::max<int64_t>(streams.count(), 1) * cacheLineBits);
    std::optional<int64_t> width = pitches.asConstant();
    if (std::optional<int64_t> step = streams.lineStep().asConstant();
        width > 0 && step > 0)
      rounds =
          llvm::divideCeil(streams.end() / slots * elements / *width, *step);
    int64_t requests = rounds * streams.count();
    for (int64_t part = 0, sent = 0; part < parts; ++part) {
      for (; sent * parts < (part + 1) * requests; ++sent) {
        int64_t round = sent / streams.count();
        streams.prefetch(position + block.rows * elements * round / rounds *
                                        perProduct,
                         sent % streams.count());
      }
      body(part);
    }
  }

  /// The lanes of the sums are added up in two passes, so that little waits for
  /// each register tile's last products.
  void multiplyKeys(const Block &block, const Step &step) const {
    int64_t keys = block.rows == 1 ? keysOfOneRow : span, apart = lanes / keys;
    Expr count = roundUp(step.keys.count, lanes);
    const auto &rowAt =
        block.tile.wordsAt ? block.tile.wordsAt : block.tile.rowAt;
    forLoop(b, 0, count / keys, 1, {}, [&](Expr tile) {
      SmallVector<RowLoader> loaders;
      for (int64_t i = 0; i < keys; ++i)
        loaders.push_back(rowAt(tile * keys + i));
      Expr position = (block.first * slots + block.rows * keys * tile) *
                      (keyRows.pitch * perProduct);
      for (auto [i, segment] : llvm::enumerate(task.segments)) {
        Exprs sums = multiplySegment(block, loaders, segment, position);
        for (int64_t row = 0; row < block.rows; ++row)
          folded.store(foldLanes(ArrayRef(sums).slice(row * keys, keys), apart),
                       {i, row, tile, 0});
      }
    });
    forLoop(b, 0, count, lanes, {}, [&](Expr slot) {
      for (auto [i, dots] : llvm::enumerate(products))
        for (int64_t row = 0; row < block.rows; ++row) {
          Exprs tiles;
          for (int64_t tile = 0; tile < apart; ++tile)
            tiles.push_back(
                folded.load({i, row, slot / keys + tile, 0}, lanes));
          Expr scores = permute(foldLanes(tiles, 1), [&](int64_t key) {
            return key % keys * apart + key / keys;
          });
          if (block.tile.wordsAt)
            scores = scores * task.scale;
          if (block.tile.factors)
            scores = scores * block.tile.factors->load({slot}, lanes);
          dots.store(scores, {block.first + row, slot});
        }
    });
  }

  /// The products of a block and some keys, spread over the lanes.
  Exprs multiplySegment(const Block &block, ArrayRef<RowLoader> loaders,
                        const Segment &segment, Expr position) const {
    int64_t keys = std::ssize(loaders), perLoad = keyRows.vectorsPerLoad;
    int64_t run = chooseRun(task.segments, lanes,
                            block.tile.isComputed
                                ? computedRun / lanes
                                : std::max(block.tile.fitTurn(keys), perLoad));
    Expr perColumn = block.rows * keys * perProduct;
    Exprs sums(block.rows * keys, floatVector(b, lanes, 0));
    auto addLoad = [&](Expr column, int64_t skip) {
      auto loads = llvm::map_to_vector(loaders, [&](const RowLoader &load) {
        return load(column, run * lanes, skip);
      });
      addDots(sums, block, loads, column + skip, segment);
    };
    forLoop(b, segment.begin / lanes * lanes, segment.end, run * lanes, {sums},
            [&](Expr column) {
              takeTurn(block, position + column * perColumn, keys * run,
                       run / perLoad, [&](int64_t i) {
                         addLoad(column, i * perLoad * lanes);
                       });
            });
    return sums;
  }

  Expr addPairs(Expr left, Expr right, Expr sum) const {
    Simd vectors = task.simd;
    vectors.mayUseTiles = false;
    return MicroKernel::choose(vectors, b.getBF16Type())
        .multiplyAdd(left, right, sum);
  }

  /// Multiplies one load of each key by each row's query.
  void addDots(MutableArrayRef<Expr> sums, const Block &block,
               ArrayRef<Exprs> loads, Expr column,
               const Segment &segment) const {
    if (block.tile.wordsAt) {
      for (auto [i, sum] : llvm::enumerate(sums)) {
        Expr row = block.first + i / loads.size();
        sum = addPairs(queries.load({row, column / 2}, lanes),
                       loads[i % loads.size()].front(), sum);
      }
      return;
    }
    for (int64_t part = 0; part < keyRows.vectorsPerLoad; ++part) {
      Expr at = column + part * lanes;
      Expr *sum = sums.begin();
      for (int64_t row = 0; row < block.rows; ++row) {
        Expr query = queries.load({block.first + row, at}, lanes);
        query = keepSegment(query, at, segment);
        for (const Exprs &key : loads) {
          *sum = fma(query, keepSegment(key[part], at, segment), *sum);
          ++sum;
        }
      }
    }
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

  void weigh(Expr row, const Keys &keys) const {
    ScoreRow tile(task, products, rowTerms, row, keys);
    Expr reduced = tile.applyScoreAndMask();
    RowState state = loadState(row);
    if (task.op.getReduction())
      state.total[0] = task.normalizer->reducer(state.total[0], reduced);
    rescale.store(task.normalizer->step(tile, state).front(), {row, 0});
    storeState(state, row);
  }

  /// Gives the weights the factors of V's rows. A hidden key's may be NaN.
  void scaleWeights(const TileReader &tile, const Keys &keys) const {
    if (!tile.factors)
      return;
    forLoop(b, 0, keys.count, lanes, {}, [&](Expr slot) {
      Expr factors = tile.factors->load({slot}, lanes);
      forEachRow([&](Expr row) {
        Expr weights = products.front().load({row, slot}, lanes);
        products.front().store(select(equal(weights, 0), 0, weights * factors),
                               {row, slot});
      });
    });
  }

  /// Whether a key that is hidden may have left a weight of zero in the block.
  Expr hidesKeys(const Block &block, const Keys &keys) const {
    Expr found = keys.masked.like(0);
    ifThen(task.hasScore ? found.like(1) : keys.masked, found, [&] {
      forLoop(b, 0, keys.count, lanes, found, [&](Expr slot) {
        Expr isZero = broadcast(found, lanes);
        for (int64_t row = 0; row < block.rows; ++row) {
          Expr weights =
              products.front().load({block.first + row, slot}, lanes);
          isZero = isZero | equal(weights, 0);
        }
        found = reduce(vector::CombiningKind::OR, isZero);
      });
    });
    return found;
  }

  /// A single row is bound by memory, and keeps its weights in f32.
  static bool takesKeysInPairs(const Block &block) {
    return block.tile.wordsAt && block.rows > 1;
  }

  /// Adds two keys' values, whose words are first cut into those of the even
  /// columns and of the odd ones.
  void addKeyPair(MutableArrayRef<Expr> sums, const Block &block, Expr slot,
                  Expr column) const {
    RowLoader first = block.tile.wordsAt(slot);
    RowLoader second = block.tile.wordsAt(slot + 1);
    Exprs values;
    while (values.size() < sums.size() / block.rows) {
      int64_t skip = std::ssize(values) * lanes;
      Expr x = first(column, lanes, skip)[0],
           y = second(column, lanes, skip)[0];
      values.append({(x & 0xffff) | (y << 16), (x >> 16) | (y & -0x10000)});
    }
    for (auto [i, sum] : llvm::enumerate(sums)) {
      Expr pair = weightPairs.load({block.first + i / values.size(), slot / 2});
      sum = addPairs(broadcast(pair, lanes), values[i % values.size()], sum);
    }
  }

  void multiplyValues(const Block &block, const Step &step) const {
    if (takesKeysInPairs(block))
      forLoop(b, 0, step.keys.count, lanes, {}, [&](Expr slot) {
        for (int64_t i = 0; i < block.rows; ++i) {
          Expr weights = products.front().load({block.first + i, slot}, lanes);
          weightPairs.store(
              bitcast(weights.to(b.getBF16Type()), b.getF32Type()),
              {block.first + i, slot / 2});
        }
      });
    Expr plainKeys = select(hidesKeys(block, step.keys), 0, step.keys.count);
    int64_t vectors = block.rows == 1 ? valuesOfOneRow : span;
    Expr width = roundUp(task.value.width, lanes);
    Expr whole = width / (vectors * lanes) * (vectors * lanes);
    auto cover = [&](Expr begin, Expr end, int64_t count) {
      std::optional<int64_t> columns = (end - begin).asConstant();
      if (columns == 0)
        return;
      if (columns == count * lanes)
        addValues(block, begin, lanes, count, step, plainKeys);
      else
        forLoop(b, begin, end, count * lanes, {}, [&](Expr column) {
          addValues(block, column,
                    std::gcd(begin.asConstant().value_or(lanes), count * lanes),
                    count, step, plainKeys);
        });
    };
    cover(whole.like(0), whole, vectors);
    cover(whole, width, ((width - whole) / lanes).asConstant().value_or(1));
  }

  /// Keys from `plainKeys` on are left out where their weight is zero, since a
  /// NaN in V must not reach the rows that cannot see it.
  void addValues(const Block &block, Expr column, int64_t multiple,
                 int64_t vectors, const Step &step, Expr plainKeys) const {
    Exprs sums(block.rows * vectors, floatVector(b, lanes, 0));
    auto addKey = [&](Expr slot, bool skipsZeros) {
      RowLoader load = block.tile.rowAt(slot);
      Exprs values;
      while (std::ssize(values) < vectors)
        values.append(load(column, multiple, std::ssize(values) * lanes));
      Expr *sum = sums.begin();
      for (int64_t row = 0; row < block.rows; ++row) {
        Expr weight =
            broadcast(products.front().load({block.first + row, slot}), lanes);
        for (Expr value : values) {
          Expr added = fma(weight, value, *sum);
          *sum = skipsZeros ? select(equal(weight, 0), *sum, added) : added;
          ++sum;
        }
      }
    };
    Expr before = (task.rows * keyRows.pitch + block.first * valueRows.pitch +
                   block.rows * column) *
                  slots;
    Expr first = before * perProduct;
    Expr perSlot = block.rows * vectors * lanes * perProduct;
    auto addKeys = [&](Expr begin, Expr end, int64_t keys, bool skipsZeros) {
      bool inPairs = !skipsZeros && takesKeysInPairs(block);
      forLoop(b, begin, end, keys, {sums}, [&](Expr slot) {
        takeTurn(block, first + slot * perSlot, keys * vectors,
                 inPairs ? keys / 2 : keys, [&](int64_t i) {
                   inPairs ? addKeyPair(sums, block, slot + 2 * i, column)
                           : addKey(slot + i, skipsZeros);
                 });
      });
    };
    int64_t keys = std::max<int64_t>(block.tile.fitTurn(vectors),
                                     1 + takesKeysInPairs(block));
    Expr whole = plainKeys / keys * keys;
    addKeys(whole.like(0), whole, keys, /*skipsZeros=*/false);
    addKeys(whole, step.keys.count, 1, /*skipsZeros=*/true);

    for (auto [i, sum] : llvm::enumerate(sums)) {
      Expr row = block.first + static_cast<int64_t>(i) / vectors;
      Expr at = column + static_cast<int64_t>(i) % vectors * lanes;
      Expr factor = rescale.load({row, 0}, lanes);
      outputs.store(fma(outputs.load({row, at}, lanes), factor, sum),
                    {row, at});
    }
  }

  void finish(Expr row) const {
    valueRows.zip(outputs, row);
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
  KeyStreams streams;
  int64_t slots;
  TileRows keyRows, valueRows;
  /// The elements that are read of each key, and how far the streams advance
  /// for each that a row multiplies.
  Expr pitches, perProduct;
  TermTable rowTerms;
  /// Each is [row][…].
  Buffer queries, outputs, level, total, rescale, weightPairs;
  /// Likewise for each segment. The first become the weights.
  SmallVector<Buffer> products;
  /// [segment][row of a block][register tile][lane]
  Buffer folded;
};

} // namespace

void emitDotsLoop(const Task &task) { DotsLoop(task).emit(); }

} // namespace attn::cpu
