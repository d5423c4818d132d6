// Cuts each axis of the score matrix into shares, and gives each task one share
// of every axis.
//
// A gradient lacks some axes: dK has no queries, and a table may have only
// heads. Tasks that differ along those would add to the same elements. There
// are two ways around that:
//
// - They take turns. A share of the queries and keys is cut into n by n blocks,
//   and in turn t task i has the queries i and the keys i + t, as in a Latin
//   square. That is free, but gives only n tasks for n² blocks.
// - Each gets a private copy, and the copies are added up in order.
//
// Axes are cut only until there are enough tasks, in the cheapest way first.
// The cut depends on sizes alone, and so do the bits of the result.

#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "lib/Emit/Strided.h"
#include "lib/Tiling/StoreRows.h"
#include "lib/Tiling/TileBackward.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
namespace {

/// The number of tasks to aim for, and the number to settle for.
constexpr int64_t kWantedTasks = 64, kEnoughTasks = 48;
/// A task with fewer scores than this would not repay its copies.
constexpr int64_t kFewestScores = 1 << 18;
/// Nor would a turn with fewer queries repay packing its keys again.
constexpr int64_t kFewestQueries = 256;

/// One axis of the score matrix.
struct Axis {
  Expr countShares() const { return ceilDiv(size, span); }

  Expr size;
  /// The coordinates in one share; at least 1.
  Expr span;
};

/// A gradient, and its private copies.
class Copies {
public:
  /// `sharers` has, for each axis, the number of consecutive coordinates that
  /// add to one element.
  Copies(Value gradient, Exprs sharers, bool isDense = false)
      : gradient(gradient), sharers(std::move(sharers)), isDense(isDense) {}

  void allocate(ArrayRef<Axis> axes, Expr turns);
  /// The copy that a task adds to, given its shares and then its place in them.
  Value selectCopy(ArrayRef<Expr> shares) const;
  void addUp() const;

  Value gradient;
  Exprs sharers;
  /// It has an element for each query and key.
  bool isDense;

private:
  Builder &builder() const { return sharers.front().builder(); }

  /// The number of copies along each axis, and then among those that take
  /// turns.
  Exprs counts;
  /// The gradient itself if that is f32, and the others along one more
  /// dimension, unless there are known to be none.
  Value first, others;
};

class ShareTiler {
public:
  ShareTiler(Backward &backward, ScheduleAttr schedule);

  void run();

private:
  Copies describeMatrices(Value gradient, int64_t rows) const;
  Copies describeSum(unsigned number) const;
  Expr countTasks() const;
  void cutAxes();
  void cutScores(Expr tasks);
  void emitTask(KeyPlan &plan, const Grid &grid, Exprs shares, Expr turn);
  Gradients selectCopies(ArrayRef<Expr> shares) const;

  Backward &backward;
  Builder &b;
  ScheduleAttr schedule;
  SmallVector<Axis> axes;
  /// How many tasks work in one share of the queries and keys.
  Expr turns;
  SmallVector<Copies> gradients;
};

} // namespace

void Copies::allocate(ArrayRef<Axis> axes, Expr turns) {
  Builder &b = builder();
  for (auto [axis, run] : llvm::zip_equal(axes, sharers)) {
    // A run may begin in the middle of one share and end in another's.
    Expr touched =
        run / axis.span + select(equal(run % axis.span, 0), 0, run.like(2));
    Expr count = clamp(touched, 1, axis.countShares());
    counts.push_back(select(equal(axis.span % run, 0), 1, count));
  }
  Expr hasRows = equal(min(atRows(sharers), atColumns(sharers)), 1);
  counts.push_back(select(hasRows, 1, turns));
  Exprs sizes = sizesOf(b, gradient);
  first = getElementTypeOrSelf(gradient).isF32()
              ? gradient
              : memref::AllocOp::create(b, getAsOpFoldResult(unwrap(sizes)),
                                        b.getF32Type());
  auto zero = [&] { return f32Constant(b, 0); };
  fillBuffer(b, first, zero);
  sizes.insert(sizes.begin(), product(counts) - 1);
  if (sizes.front().asConstant() != 0)
    others = tabulate(sizes, zero);
}

Value Copies::selectCopy(ArrayRef<Expr> shares) const {
  Builder &b = builder();
  if (!others)
    return first;
  Expr number = indexConstant(b, 0);
  for (auto [share, count] : llvm::zip_equal(shares, counts))
    number = number * count + share % count;

  Strided own(b, first), other(b, others);
  auto choose = [&](Expr ofFirst, Expr ofOther) -> Value {
    return select(equal(number, 0), ofFirst, ofOther);
  };
  SmallVector<Value> strides;
  for (auto [x, y] : llvm::zip(own.strides, llvm::drop_begin(other.strides)))
    strides.push_back(choose(x, y));
  SmallVector<int64_t> anyStrides(strides.size(), ShapedType::kDynamic);
  auto type = MemRefType::get(
      shapeOf(first), b.getF32Type(),
      StridedLayoutAttr::get(b.getContext(), ShapedType::kDynamic, anyStrides));
  return memref::ReinterpretCastOp::create(
      b, type, choose({b, own.base}, {b, other.base}),
      OpFoldResult(choose(own.offset, other.offsetOf(number - 1))),
      memref::getMixedSizes(b, b.getLoc(), first),
      SmallVector<OpFoldResult>(strides.begin(), strides.end()));
}

void Copies::addUp() const {
  Builder &b = builder();
  Loops loops = loopsOf(first);
  loops.insert(loops.begin(), std::ssize(loops));
  ifThen(product(counts) > 1, {}, [&] {
    mapTensors(b, Indexed(others, loops), whole(first),
               [](Elements x) { return x[1] + x[0]; });
  });
  if (first != gradient)
    mapTensors(b, whole(first), whole(gradient),
               [](Elements x) { return x[0].to(x[1].type()); });
}

/// `rows` is the axis, counted from the end, that the gradient's rows lie
/// along.
Copies ShareTiler::describeMatrices(Value gradient, int64_t rows) const {
  Exprs sharers = llvm::map_to_vector<4>(
      axes, [](const Axis &axis) { return max(axis.size, 1); });
  Exprs sizes = sizesOf(b, gradient);
  size_t missing = axes.size() - sizes.size();
  for (auto [i, size] : llvm::enumerate(batchOf(sizes)))
    sharers[missing + i] = max(sharers[missing + i] / max(size, 1), 1);
  sharers.end()[rows] = indexConstant(b, 1);
  return {gradient, sharers};
}

/// The dimension of a sum that is always indexed by `coordinate` itself.
static std::optional<int64_t> findDimension(Region &derivative, unsigned number,
                                            int64_t rank, Value coordinate) {
  for (int64_t dimension : llvm::seq(rank))
    if (llvm::all_of(derivative.getOps<AccumulateOp>(), [&](AccumulateOp add) {
          return add.getSum() != number ||
                 add.getIndices()[dimension] == coordinate;
        }))
      return dimension;
  return std::nullopt;
}

Copies ShareTiler::describeSum(unsigned number) const {
  AttentionBackwardOp op = backward.op;
  Region &derivative = op.getDerivative();
  Value sum = op.getSums()[number];
  Exprs sizes = sizesOf(b, sum), sharers;
  SmallVector<bool> hasAxis;
  for (auto [i, axis] : llvm::enumerate(axes)) {
    std::optional<int64_t> dimension;
    if (!derivative.empty())
      dimension = findDimension(
          derivative, number, std::ssize(sizes),
          derivative.getArgument(op.getProductCount() + kDerivativeFloats + i));
    hasAxis.push_back(dimension.has_value());
    Expr all = max(axis.size, 1);
    // In a dimension that is too short, indices are clamped and so collide.
    sharers.push_back(dimension ? select(sizes[*dimension] >= axis.size, 1, all)
                                : all);
  }
  return {sum, sharers, atRows(hasAxis) && atColumns(hasAxis)};
}

ShareTiler::ShareTiler(Backward &backward, ScheduleAttr schedule)
    : backward(backward), b(backward.b), schedule(schedule),
      turns(indexConstant(b, 1)) {
  for (Expr size : backward.buffers.rows)
    axes.push_back({size, max(size, 1)});
  axes.push_back({backward.buffers.keys, max(backward.buffers.keys, 1)});

  const Gradients &wanted = backward.gradients;
  if (wanted.query)
    gradients.push_back(describeMatrices(wanted.query, kRows));
  for (Value ofKeys : {wanted.key, wanted.value})
    if (ofKeys)
      gradients.push_back(describeMatrices(ofKeys, kColumns));
  for (unsigned number : llvm::seq(wanted.sums.size()))
    gradients.push_back(describeSum(number));
}

/// Cuts queries and keys for about that many `tasks`.
void ShareTiler::cutScores(Expr tasks) {
  Axis &queries = atRows(axes), &keys = atColumns(axes);
  int64_t queryTile = schedule.getQueryTile(), keyTile = schedule.getKeyTile();
  Expr blocks = product(llvm::map_to_vector(
                    axes, [](const Axis &axis) { return axis.span; })) /
                kFewestScores;
  Expr mostTurns =
      clamp(min(queries.span / kFewestQueries, ceilDiv(keys.span, keyTile)), 1,
            tasks);
  Expr areEnough = countTasks() * mostTurns >= kEnoughTasks;
  turns = select(areEnough, mostTurns, clamp(blocks / tasks, 1, mostTurns));
  Expr shares = select(areEnough, 1, clamp(blocks, 1, ceilDiv(tasks, turns)));

  // A share of the keys costs a copy of dQ, and one of the queries a copy of
  // both dK and dV.
  auto cut = [&](Axis &axis, Expr count, int64_t tile) {
    axis.span = ceilDiv(axis.span, count * turns * tile) * turns * tile;
  };
  Expr ratio = keys.span.toF32() / queries.span.toF32();
  Expr root(b, b.createOrFold<math::SqrtOp>(2 * shares.toF32() * ratio));
  Expr cheapest = (root + 0.5).toIndex();
  cut(keys, clamp(cheapest, 1, shares), keyTile);
  cut(queries, ceilDiv(shares, max(keys.countShares(), 1)), queryTile);
}

Expr ShareTiler::countTasks() const {
  Expr tasks = turns;
  for (const Axis &axis : axes)
    tasks = tasks * axis.countShares();
  return tasks;
}

void ShareTiler::cutAxes() {
  MutableArrayRef<Axis> batch = MutableArrayRef(axes).drop_back(2);
  auto countMissing = [&] {
    Expr tasks = max(countTasks(), 1);
    return select(tasks >= kEnoughTasks, 1, ceilDiv(kWantedTasks, tasks));
  };
  // The cut that needs no copy, and how far it goes without a dense one.
  Exprs leastSpans;
  for (auto [i, axis] : llvm::enumerate(batch)) {
    Expr least = axis.span = indexConstant(b, 1);
    for (const Copies &copies : gradients) {
      axis.span = max(axis.span, copies.sharers[i]);
      least = copies.isDense ? max(least, copies.sharers[i]) : least;
    }
    leastSpans.push_back(least);
  }
  for (auto [axis, least] : llvm::zip_equal(batch, leastSpans))
    axis.span = max(axis.span / countMissing(), least);
  cutScores(countMissing());
  for (Axis &axis : batch)
    axis.span = ceilDiv(axis.span, countMissing());
}

Gradients ShareTiler::selectCopies(ArrayRef<Expr> shares) const {
  Gradients own = backward.gradients;
  const Copies *copies = gradients.begin();
  for (Value *matrices : {&own.query, &own.key, &own.value})
    if (*matrices)
      *matrices = copies++->selectCopy(shares);
  for (Value &sum : own.sums)
    sum = copies++->selectCopy(shares);
  return own;
}

/// The parts of `tiles`, which are in order, that lie from `begin` to `end`.
static KeyTiles clip(const KeyTiles &tiles, Expr begin, Expr end) {
  Expr before = begin.like(0), begun = before;
  forLoop(begin.builder(), 0, tiles.count, 1, {before, begun}, [&](Expr step) {
    KeyTile tile = tiles.at(step);
    before = before + (tile.end <= begin).toI32();
    begun = begun + (tile.begin < end).toI32();
  });
  return {begun - before, [=](Expr step) {
            KeyTile tile = tiles.at(step + before);
            return KeyTile{max(tile.begin, begin), min(tile.end, end),
                           tile.unmasked};
          }};
}

void ShareTiler::emitTask(KeyPlan &plan, const Grid &grid, Exprs shares,
                          Expr turn) {
  Gradients own = selectCopies(shares);
  Expr place = shares.pop_back_val();
  Expr queryBlock = atRows(axes).span / turns;
  Expr firstQuery = (atRows(shares) * turns + place) * queryBlock;
  Expr endQuery = firstQuery + queryBlock;
  Exprs begins, counts;
  for (auto [axis, share] : llvm::zip(batchOf(axes), shares)) {
    begins.push_back(share * axis.span);
    counts.push_back(min(axis.span, axis.size - begins.back()));
  }

  auto emitTile = [&](ArrayRef<Expr> tile) {
    Box rows = grid.rowsOf(tile);
    auto origin = llvm::map_to_vector(rows, [](Range row) { return row.low; });
    KeyTiles queries =
        clip(plan.tilesOf(tile), firstQuery.toI32(), endQuery.toI32());
    ifThen(queries.count > 0, {}, [&] {
      backward
          .emitPartial(schedule, Streamed::Queries, own, origin,
                       rows.back().high - rows.back().low + 1, queries)
          .setAdds(true);
    });
  };
  Expr matrices = counts.empty() ? indexConstant(b, 1) : product(counts);
  forLoop(b, 0, matrices, 1, {}, [&](Expr matrix) {
    Exprs tile = delinearize(matrix, counts);
    for (auto [coordinate, begin] : llvm::zip_equal(tile, begins))
      coordinate = coordinate + begin;
    // Key tiles are dealt out one by one, which evens out a causal mask.
    tile.emplace_back();
    forLoop(b, shares.back() * turns + (place + turn) % turns,
            grid.getCounts().back(), axes.back().countShares() * turns, {},
            [&](Expr keyTile) {
              tile.back() = keyTile;
              emitTile(tile);
            });
  });
}

void ShareTiler::run() {
  cutAxes();
  for (Copies &copies : gradients)
    copies.allocate(axes, turns);

  Exprs rows = backward.buffers.rows;
  Expr queries = std::exchange(rows.back(), backward.buffers.keys);
  Grid grid(rows, schedule.getKeyTile());
  KeyPlan plan(backward.analyzeMask(Streamed::Queries), grid, queries,
               schedule.getQueryTile(), TileTests::ByLists);
  Exprs counts = llvm::map_to_vector<4>(axes, std::mem_fn(&Axis::countShares));
  counts.push_back(turns);
  forLoop(b, 0, turns, 1, {}, [&](Expr turn) {
    forEachTask(product(counts), [&](Expr task) {
      // Under a causal mask the last queries take longest, so they start first.
      emitTask(plan, grid, delinearize(product(counts) - 1 - task, counts),
               turn);
    });
  });
  for (const Copies &copies : gradients)
    copies.addUp();
}

void tileBackwardInShares(Backward &backward, ScheduleAttr schedule) {
  ShareTiler(backward, schedule).run();
}

} // namespace attn
