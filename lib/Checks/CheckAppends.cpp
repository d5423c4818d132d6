#include "dialect/MapTensors.h"
#include "dialect/Marks.h"
#include "dialect/Shapes.h"
#include "lib/Checks/CheckData.h"
#include "lib/Checks/Hazards.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/IR/Dominance.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// The sizes that decide whether the rows fit. A paged cache's capacity is that
/// of one page.
static std::array<Extent, 3> capacityRowsAndPages(AppendOp op) {
  Extent capacity = traceBack({op.getCache(), kRows});
  return {capacity, traceBack({op.getRows(), kRows}),
          op.getTable() ? traceBack({op.getCache(), 0}) : capacity};
}

/// A read that cannot be out of range, and so needs no check of its own.
static Expr readIndex(Builder &b, Value tensor, ArrayRef<Expr> point) {
  Expr read = extract(b, tensor, point);
  read.value().getDefiningOp()->setAttr(kClampAttr, b.getUnitAttr());
  return read.toIndex();
}

/// Whether `capacity` rows, which `what` describes, leave room from `first` on.
static Expr requireRoom(AppendOp op, Expr first, Expr capacity,
                        StringRef what) {
  Builder &b = first.builder();
  Expr count = sizeOf(b, capacityRowsAndPages(op)[1]);
  Expr isInside = first >= 0;
  isInside = isInside & (first <= capacity - count);
  RequireOp::create(b, op.getLoc(), isInside,
                    fmt::format("attn.append: {}, which has no room for {{}} "
                                "rows at position {{}}{}",
                                what.str(), describeOrigin(op.getPositions())),
                    unwrap({capacity, count, first}));
  return isInside;
}

/// Whether all of `positions` from `point` on leave room, in each of `group`.
static void requireRows(Builder &b, ArrayRef<AppendOp> group, Value positions,
                        Exprs point, Expr &fits) {
  if (std::ssize(point) < rankOf(positions)) {
    Expr size = sizeOf(b, {positions, std::ssize(point)});
    return forLoop(b, 0, size, 1, fits, [&](Expr index) {
      point.push_back(index);
      requireRows(b, group, positions, point, fits);
    });
  }
  Expr first = readIndex(b, positions, point);
  for (AppendOp op : group) {
    Extent capacity = capacityRowsAndPages(op)[0];
    fits = fits & requireRoom(op, first, sizeOf(b, capacity),
                              fmt::format("dimension {} of {} is {{}}",
                                          capacity.dimension,
                                          describe(capacity.tensor)));
  }
}

/// Whether one sequence's rows have pages, and the cache has those.
static void requirePages(AppendOp op, Expr sequence, Expr first, Expr &fits) {
  Builder &b = first.builder();
  Value table = op.getTable();
  auto [capacity, rows, pages] = capacityRowsAndPages(op);
  Expr pageSize = sizeOf(b, capacity), count = sizeOf(b, rows);
  Expr hasRoom = requireRoom(op, first, sizeOf(b, {table, 1}) * pageSize,
                             "a sequence's pages hold {} tokens");
  fits = fits & hasRoom;
  ifThen(hasRoom & (count > 0), fits, [&] {
    Expr begin = first / pageSize, last = (first + count - 1) / pageSize;
    forLoop(b, begin, last + 1, 1, fits, [&](Expr entry) {
      Expr page = readIndex(b, table, {sequence, entry});
      Hazard hazard =
          checkIndex(op, "page", page, table, pages, sizeOf(b, pages));
      Expr exists = !hazard.isBad;
      hazard.require(b, exists, hazard.values);
      fits = fits & exists;
    });
  });
}

static void requirePages(Builder &b, ArrayRef<AppendOp> group, Value positions,
                         Value table, Expr &fits) {
  forLoop(b, 0, sizeOf(b, {table, 0}), 1, fits, [&](Expr sequence) {
    Exprs point;
    if (rankOf(positions) == 1)
      point = {shapeOf(positions)[0] == 1 ? sequence.like(0) : sequence};
    Expr first = positions.getType().isIndex() ? Expr(b, positions)
                                               : readIndex(b, positions, point);
    for (AppendOp op : group)
      requirePages(op, sequence, first, fits);
  });
}

/// A GPU runs on after a failed check, so the rows are sent outside the cache,
/// where they are not stored.
static void checkTogether(ArrayRef<AppendOp> group) {
  AppendOp first = group.front();
  Builder b(first.getLoc(), first);
  Value positions = first.getPositions(), table = first.getTable();
  Value flag = createEmpty(b, RankedTensorType::get({}, b.getI1Type()), {});
  flag = mapTensors(b, {}, whole(flag), [&](Elements) {
    Expr fits = constant(b, b.getI1Type(), 1);
    if (table)
      requirePages(b, group, positions, table, fits);
    else
      requireRows(b, group, positions, {}, fits);
    return fits;
  });
  Value checked =
      positions.getType().isIndex()
          ? createEmpty(b, RankedTensorType::get({}, b.getIndexType()), {})
          : createEmptyLike(b, positions);
  checked =
      mapTensors(b, {whole(flag), whole(positions)}, whole(checked),
                 [](Elements x) { return select(x[0], x[1], -kMaxSize); });
  for (AppendOp op : group)
    op.getPositionsMutable().assign(checked);
}

/// The caches of a model share their positions, and one check guards them all.
/// One that is marked has had its positions checked, and drops rows outside.
void checkAppends(Scope &scope) {
  DominanceInfo dominance;
  SmallVector<SmallVector<AppendOp>> groups;
  for (Operation *each : scope.getOps()) {
    auto op = dyn_cast<AppendOp>(each);
    if (!op || op->hasAttr(kClampAttr) ||
        (op.getPositions().getType().isIndex() && !op.getTable()))
      continue;
    auto *group = llvm::find_if(groups, [&](ArrayRef<AppendOp> others) {
      AppendOp first = others.front();
      return first.getPositions() == op.getPositions() &&
             first.getTable() == op.getTable() &&
             first->getBlock() == op->getBlock() &&
             llvm::all_of(capacityRowsAndPages(op), [&](Extent extent) {
               return ShapedType::isStatic(extent.staticSize()) ||
                      dominance.properlyDominates(extent.tensor, first);
             });
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(op);
  }
  llvm::for_each(groups, checkTogether);
}

} // namespace attn
