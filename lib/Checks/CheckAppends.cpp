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

static std::array<Extent, 2> capacityAndRows(AppendOp op) {
  return {traceBack({op.getCache(), kRows}), traceBack({op.getRows(), kRows})};
}

/// Whether all of `positions` from `point` on leave room, in each of `group`.
static void requireRoom(Builder &b, ArrayRef<AppendOp> group, Value positions,
                        Exprs point, Expr &fits) {
  if (std::ssize(point) < rankOf(positions)) {
    Expr size = sizeOf(b, {positions, std::ssize(point)});
    return forLoop(b, 0, size, 1, fits, [&](Expr index) {
      point.push_back(index);
      requireRoom(b, group, positions, point, fits);
    });
  }
  Expr read = extract(b, positions, point);
  read.value().getDefiningOp()->setAttr(kClampAttr, b.getUnitAttr());
  Expr first = read.toIndex();
  for (AppendOp op : group) {
    auto [capacity, rows] = capacityAndRows(op);
    Exprs sizes = {sizeOf(b, capacity), sizeOf(b, rows), first};
    Expr isInside = first >= 0;
    isInside = isInside & (first <= sizes[0] - sizes[1]);
    RequireOp::create(
        b, op.getLoc(), isInside,
        fmt::format("attn.append: dimension {} of {} is {{}}, which has no "
                    "room for {{}} rows at position {{}}{}",
                    capacity.dimension, describe(capacity.tensor),
                    describeOrigin(positions)),
        unwrap(sizes));
    fits = fits & isInside;
  }
}

/// A GPU runs on after a failed check, so the rows are sent outside the cache,
/// where they are not stored.
static void checkTogether(ArrayRef<AppendOp> group) {
  AppendOp first = group.front();
  Builder b(first.getLoc(), first);
  Value positions = first.getPositions();
  Value flag = createEmpty(b, RankedTensorType::get({}, b.getI1Type()), {});
  flag = mapTensors(b, {}, whole(flag), [&](ArrayRef<Expr>) {
    Expr fits = constant(b, b.getI1Type(), 1);
    requireRoom(b, group, positions, {}, fits);
    return fits;
  });
  Value checked = mapTensors(
      b, {whole(flag), whole(positions)}, whole(createEmptyLike(b, positions)),
      [](ArrayRef<Expr> x) { return select(x[0], x[1], -kMaxSize); });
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
    if (!op || op.getPositions().getType().isIndex() || op->hasAttr(kClampAttr))
      continue;
    auto *group = llvm::find_if(groups, [&](ArrayRef<AppendOp> others) {
      AppendOp first = others.front();
      return first.getPositions() == op.getPositions() &&
             first->getBlock() == op->getBlock() &&
             llvm::all_of(capacityAndRows(op), [&](Extent extent) {
               return ShapedType::isStatic(extent.staticSize()) ||
                      dominance.properlyDominates(extent.tensor, first);
             });
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(op);
  }
  llvm::for_each(groups, checkTogether);
}

} // namespace attn
