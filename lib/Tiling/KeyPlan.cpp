#include "lib/Tiling/KeyPlan.h"

#include "dialect/MapTensors.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

/// In a list, this bit of `end` says that the tile is unmasked.
static constexpr int64_t kUnmaskedBit = kMaxSize * 2;

void writeTiles(Builder &b, const KeyTiles &tiles, Region &region) {
  OpBuilder::InsertionGuard guard(b);
  Block *body = b.createBlock(&region, {}, b.getI32Type(), b.getLoc());
  KeyTile tile = tiles.at({b, body->getArgument(0)});
  YieldOp::create(b, tile.carried().values());
}

/// Orders the intervals and takes from each what earlier ones cover. Afterwards
/// none ends before it begins.
static void makeDisjoint(MutableArrayRef<Interval> intervals) {
  for (size_t sorted = 1; sorted < intervals.size(); ++sorted)
    for (size_t i = sorted; i > 0; --i) {
      Interval x = intervals[i - 1], y = intervals[i];
      Expr swap = y.begin < x.begin;
      intervals[i - 1] = {min(x.begin, y.begin), select(swap, y.end, x.end)};
      intervals[i] = {max(x.begin, y.begin), select(swap, x.end, y.end)};
    }
  for (auto [i, interval] : llvm::enumerate(intervals)) {
    if (i > 0)
      interval.begin = max(interval.begin, intervals[i - 1].end);
    interval.end = max(interval.end, interval.begin);
  }
}

KeyTiles KeyPlan::walkIntervals(ArrayRef<Range> rows) {
  Interval all = {indexConstant(b, 0), keys};
  VisibleKeys visible =
      mask ? mask->emitIntervals(rows, keys) : VisibleKeys{{all}, {}};
  if (mask)
    makeDisjoint(visible.possible);
  for (Interval &interval :
       llvm::concat<Interval>(visible.possible, visible.certain))
    interval = {interval.begin.toI32(), interval.end.toI32()};

  /// The steps from `firstStep` on begin at `origin + step · keyTile`.
  struct Run {
    Expr firstStep, origin, end;
  };
  SmallVector<Run> runs;
  Expr count = i32Constant(b, 0);
  for (auto [begin, end] : visible.possible) {
    runs.push_back({count, begin - count * keyTile, end});
    count = count + ceilDiv(end - begin, keyTile);
  }

  return {count, [this, runs, certain = visible.certain](Expr step) {
            Expr origin = runs.front().origin, limit = runs.front().end;
            for (const Run &run : ArrayRef(runs).drop_front()) {
              Expr reached = step >= run.firstStep;
              origin = select(reached, run.origin, origin);
              limit = select(reached, run.end, limit);
            }
            Expr begin = origin + step * keyTile;
            Expr end = min(begin + keyTile, limit);
            Expr unmasked = constant(b, b.getI1Type(), mask ? 0 : 1);
            for (const Interval &interval : certain) {
              Expr inside = interval.begin.asConstant() == 0
                                ? unmasked.like(1)
                                : begin >= interval.begin;
              unmasked = unmasked | (inside & (end <= interval.end));
            }
            return KeyTile{begin, end, unmasked};
          }};
}

static KeyTile loadTile(Value lists, Expr list, Expr step) {
  Expr begin = load(lists, {list, step.toIndex(), list.like(0)});
  Expr end = load(lists, {list, step.toIndex(), list.like(1)});
  return {begin, end & (kUnmaskedBit - 1), end >= kUnmaskedBit};
}

static void storeTile(KeyTile tile, Value lists, Expr list, Expr step) {
  store(tile.begin, lists, {list, step.toIndex(), list.like(0)});
  store(select(tile.unmasked, tile.end | kUnmaskedBit, tile.end), lists,
        {list, step.toIndex(), list.like(1)});
}

/// Drops the keys at both ends that no row sees. Beyond saving work, this keeps
/// the kernel from touching V past the length of a padded sequence.
KeyTile KeyPlan::trim(const RangeEmitter &rows, KeyTile tile) {
  Expr size = tile.end - tile.begin;
  auto countHidden = [&](Expr from, int64_t direction) {
    Expr hidden = i32Constant(b, 0);
    forLoop(b, 0, size, 1, hidden, [&](Expr i) {
      ifThen(equal(hidden, i), hidden, [&] {
        Expr key = from + i * direction;
        hidden = select(mask->emitTileTest(rows, key, key).high, i, i + 1);
      });
    });
    return hidden;
  };
  Expr leading = countHidden(tile.begin, 1);
  size = size - leading;
  Expr trailing = countHidden(tile.end - 1, -1);
  tile = {tile.begin + leading, tile.end - trailing, tile.unmasked};
  Expr shrank = leading + trailing > 0;
  ifThen(shrank & (trailing < size), tile.unmasked, [&] {
    tile.unmasked = mask->emitTileTest(rows, tile.begin, tile.end - 1).low;
  });
  return tile;
}

/// The tile without its hidden ends; empty if nothing in it is seen.
KeyTile KeyPlan::testTile(const RangeEmitter &rows, KeyTile tile) {
  Range seen = mask->emitTileTest(rows, tile.begin, tile.end - 1);
  tile.unmasked = seen.low;
  tile.end = select(seen.high, tile.end, tile.begin);
  ifThen(notEqual(seen.low, seen.high), tile, [&] { tile = trim(rows, tile); });
  return tile;
}

void KeyPlan::fillList(Expr list) {
  Box box = grid.rowsOf(delinearize(list, listCounts));
  KeyTiles candidates = walkIntervals(box);
  RangeEmitter rows = mask->prepareTileTests(b, box);
  Expr kept = i32Constant(b, 0);
  forLoop(b, 0, candidates.count, 1, kept, [&](Expr step) {
    KeyTile tile = testTile(rows, candidates.at(step));
    ifThen(tile.begin < tile.end, kept, [&] {
      storeTile(tile, lists, list, kept);
      kept = kept + 1;
    });
  });
  store(kept, lengths, list);
}

/// Runs `tasksEach` tasks for each tile inside the intervals.
void KeyPlan::forEachCandidate(
    Term tasksEach,
    function_ref<void(Expr, Expr, Expr, ArrayRef<Range>, KeyTile)> body) {
  Exprs counts = {listCount, mostSteps,
                  tasksEach.materialize(b, b.getIndexType())};
  forEachTask(product(counts), [&](Expr task) {
    Exprs at = delinearize(task, counts);
    Box rows = grid.rowsOf(delinearize(at[0], listCounts));
    KeyTiles candidates = walkIntervals(rows);
    Expr step = at[1].toI32();
    ifThen(step < candidates.count, {},
           [&] { body(at[0], at[1], at[2], rows, candidates.at(step)); });
  });
}

void KeyPlan::testTiles(Value tested) {
  forEachCandidate(
      1, [&](Expr list, Expr step, Expr, ArrayRef<Range> rows, KeyTile tile) {
        storeTile(testTile(mask->prepareTileTests(b, rows), tile), tested, list,
                  step);
      });
}

/// For a mask that is a matrix. Neighbouring threads take neighbouring keys, so
/// a warp reads along its rows, and each element is read once.
void KeyPlan::testKeys(Value tested) {
  // For each key: 0 if no row sees it, 2 if all do, and otherwise 1.
  Value verdicts = allocateSteps(keyTile, b.getI8Type());
  forEachCandidate(keyTile, [&](Expr list, Expr step, Expr slot,
                                ArrayRef<Range> rows, KeyTile tile) {
    Expr key = min(tile.begin + slot.toI32(), tile.end - 1);
    Range seen = mask->emitTileTest(mask->prepareTileTests(b, rows), key, key);
    store(seen.low.to(b.getI8Type()) + seen.high.to(b.getI8Type()), verdicts,
          {list, step, slot});
  });
  forEachCandidate(
      1, [&](Expr list, Expr step, Expr, ArrayRef<Range>, KeyTile tile) {
        Expr begin = tile.end, end = tile.begin, clear = end.like(0);
        forLoop(b, clear, keyTile, 1, {begin, end, clear}, [&](Expr slot) {
          Expr key = tile.begin + slot;
          Expr verdict = load(verdicts, {list, step, slot.toIndex()}).toI32();
          verdict = select(key < tile.end, verdict, 0);
          begin = select(verdict > 0, min(begin, key), begin);
          end = select(verdict > 0, key + 1, end);
          clear = clear + verdict / 2;
        });
        storeTile({begin, end, equal(clear, end - begin)}, tested, list, step);
      });
}

/// Each tile that stays counts those before it, so no thread waits for another.
void KeyPlan::dropEmptyTiles(Value tested) {
  forEachTask(listCount * mostSteps, [&](Expr task) {
    Exprs at = delinearize(task, {listCount, mostSteps});
    Expr list = at[0], step = at[1].toI32();
    Expr count =
        walkIntervals(grid.rowsOf(delinearize(list, listCounts))).count;
    auto countKept = [&] {
      Expr kept = step.like(0);
      forLoop(b, 0, step, 1, kept, [&](Expr earlier) {
        KeyTile tile = loadTile(tested, list, earlier);
        kept = kept + (tile.begin < tile.end).toI32();
      });
      return kept;
    };
    ifThen(step < count, {}, [&] {
      KeyTile tile = loadTile(tested, list, step);
      ifThen(tile.begin < tile.end, {},
             [&] { storeTile(tile, lists, list, countKept()); });
    });
    ifThen(equal(step, count), {}, [&] { store(countKept(), lengths, list); });
  });
}

/// A buffer of [list, step, `width`].
Value KeyPlan::allocateSteps(int64_t width, Type element) {
  constexpr int64_t any = ShapedType::kDynamic;
  return memref::AllocOp::create(b, MemRefType::get({any, any, width}, element),
                                 unwrap({listCount, mostSteps}));
}

KeyPlan::KeyPlan(std::optional<MaskAnalysis> analysis, const Grid &grid,
                 Expr keys, unsigned keyTile, TileTests tests)
    : b(keys.builder()), grid(grid), keys(keys), keyTile(keyTile),
      mask(std::move(analysis)) {
  if (!mask || !mask->needsTileTests() || tests == TileTests::None)
    return;

  for (auto [i, count] : llvm::enumerate(grid.getCounts()))
    listCounts.push_back(mask->uses(i) ? count : min(count, 1));
  listCount = product(listCounts);
  // Each interval may end in a short tile, and one more task writes the length.
  mostSteps = keys / keyTile + (kMaxIntervals + 1);
  lists = allocateSteps(2, b.getI32Type());
  lengths = memref::AllocOp::create(
      b, MemRefType::get({ShapedType::kDynamic}, b.getI32Type()),
      listCount.value());
  if (tests == TileTests::ByLists) {
    forEachTask(listCount, [&](Expr list) { fillList(list); });
    return;
  }
  Value tested = allocateSteps(2, b.getI32Type());
  if (mask->readsMatrix())
    testKeys(tested);
  else
    testTiles(tested);
  dropEmptyTiles(tested);
}

KeyTiles KeyPlan::tilesOf(ArrayRef<Expr> tile) {
  if (!lists)
    return walkIntervals(grid.rowsOf(tile));
  Expr list = indexConstant(b, 0);
  for (auto [i, count, index] : llvm::enumerate(listCounts, tile))
    if (mask->uses(i))
      list = list * count + index;
  return {load(lengths, list),
          [this, list](Expr step) { return loadTile(lists, list, step); }};
}

} // namespace attn
