#include "lib/Transforms/Tiling/KeyPlan.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

/// In a list, this bit of `end` says that the tile is unmasked.
static constexpr int64_t kUnmaskedBit = kMaxSize * 2;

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

KeyTile KeyPlan::load(Expr list, Expr step) {
  auto field = [&](int64_t i) {
    return Expr(
        b, memref::LoadOp::create(
               b, lists, unwrap({list, step.toIndex(), indexConstant(b, i)})));
  };
  Expr begin = field(0), end = field(1);
  return {begin, end & (kUnmaskedBit - 1), end >= kUnmaskedBit};
}

void KeyPlan::store(Expr list, Expr step, KeyTile tile) {
  Expr end = select(tile.unmasked, tile.end | kUnmaskedBit, tile.end);
  for (auto [i, field] : llvm::enumerate(Exprs{tile.begin, end}))
    memref::StoreOp::create(
        b, field, lists, unwrap({list, step.toIndex(), indexConstant(b, i)}));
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

/// Writes each candidate tile at its own step, empty if nothing in it is seen.
void KeyPlan::testTiles(Expr list, Expr tester, unsigned testers) {
  Box box = grid.rowsOf(delinearize(list, listCounts));
  KeyTiles candidates = walkIntervals(box);
  RangeEmitter rows = mask->prepareTileTests(b, box);
  forLoop(b, tester.toI32(), candidates.count, testers, {}, [&](Expr step) {
    KeyTile tile = candidates.at(step);
    Range seen = mask->emitTileTest(rows, tile.begin, tile.end - 1);
    tile.unmasked = seen.low;
    tile.end = select(seen.high, tile.end, tile.begin);
    ifThen(notEqual(seen.low, seen.high), tile,
           [&] { tile = trim(rows, tile); });
    store(list, step, tile);
  });
  ifThen(equal(tester, 0), {}, [&] {
    memref::StoreOp::create(b, candidates.count, lengths, list.value());
  });
}

void KeyPlan::dropEmptyTiles(Expr list) {
  Expr kept = i32Constant(b, 0);
  KeyTiles tiles = readList(list);
  forLoop(b, 0, tiles.count, 1, kept, [&](Expr step) {
    KeyTile tile = tiles.at(step);
    ifThen(tile.begin < tile.end, kept, [&] {
      store(list, kept, tile);
      kept = kept + 1;
    });
  });
  memref::StoreOp::create(b, kept, lengths, list.value());
}

KeyTiles KeyPlan::readList(Expr list) {
  return {{b, memref::LoadOp::create(b, lengths, list.value())},
          [this, list](Expr step) { return load(list, step); }};
}

KeyPlan::KeyPlan(AttentionOp op, const Grid &grid, Expr keys, unsigned keyTile,
                 unsigned testers)
    : b(keys.builder()), grid(grid), keys(keys), keyTile(keyTile) {
  if (!op.getMask().empty())
    mask.emplace(op);
  if (!mask || !mask->needsTileTests())
    return;

  for (auto [i, count] : llvm::enumerate(grid.getCounts()))
    listCounts.push_back(mask->uses(i) ? count : min(count, 1));
  Expr count = product(listCounts);
  // Each interval may end in a short tile.
  Expr steps = keys / keyTile + kMaxIntervals;
  constexpr int64_t any = ShapedType::kDynamic;
  lists =
      memref::AllocOp::create(b, MemRefType::get({any, any, 2}, b.getI32Type()),
                              unwrap({count, steps}));
  lengths = memref::AllocOp::create(b, MemRefType::get({any}, b.getI32Type()),
                                    count.value());

  forEachTask(count * testers, [&](Expr task) {
    Exprs at = delinearize(task, {count, indexConstant(b, testers)});
    testTiles(at[0], at[1], testers);
    if (testers == 1)
      dropEmptyTiles(task);
  });
  if (testers > 1)
    forEachTask(count, [&](Expr list) { dropEmptyTiles(list); });
}

KeyTiles KeyPlan::tilesOf(ArrayRef<Expr> tile) {
  if (!lists)
    return walkIntervals(grid.rowsOf(tile));
  Expr list = indexConstant(b, 0);
  for (auto [i, count, index] : llvm::enumerate(listCounts, tile))
    if (mask->uses(i))
      list = list * count + index;
  return readList(list);
}

} // namespace attn
