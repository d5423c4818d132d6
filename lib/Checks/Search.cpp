#include "lib/Checks/Search.h"

#include "lib/Analysis/RangeEmitter.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Emit/Tasks.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <map>

using namespace mlir;

namespace attn {

bool dependsOnData(Value value) {
  SetVector<Value> sources;
  sources.insert(value);
  for (size_t i = 0; i < sources.size(); ++i) {
    Operation *op = sources[i].getDefiningOp();
    if (!op || isa<ShapedType>(sources[i].getType()))
      continue;
    WalkResult result = op->walk([&](Operation *inner) {
      sources.insert_range(inner->getOperands());
      return WalkResult(failure(isa<tensor::ExtractOp>(inner)));
    });
    if (result.wasInterrupted())
      return true;
  }
  return false;
}

void inCheckRegion(Builder &b, function_ref<void()> body) {
  auto op = scf::ExecuteRegionOp::create(b, TypeRange());
  op.setNoInline(true);
  op->setAttr(kCheckAttr, b.getUnitAttr());
  OpBuilder::InsertionGuard guard(b);
  b.createBlock(&op.getRegion());
  body();
  scf::YieldOp::create(b);
}

namespace {

/// The search for hazards that depend on the same coordinates.
class Searcher {
public:
  Searcher(Builder &b, RegionValues &values, const SearchSpace &space,
           ArrayRef<const Hazard *> hazards, ArrayRef<size_t> used)
      : b(b), values(values), space(space), hazards(hazards), used(used),
        low(space.sizes.size(), indexConstant(b, 0)) {
    for (size_t axis : used)
      if (axis >= space.firstInTile || axis == used.back())
        tiled.push_back(axis);
  }

  void run(Block &block);

private:
  Expr mayBeBad(RangeEmitter ranges);
  Box boxOf(std::optional<Expr> side);
  Expr requireAtPoint();
  Expr stepToSibling(Expr side);
  void searchTile();

  Builder &b;
  RegionValues &values;
  const SearchSpace &space;
  ArrayRef<const Hazard *> hazards;
  ArrayRef<size_t> used;
  SmallVector<size_t> tiled;
  /// The first point of the current box.
  Exprs low;
};

} // namespace

Expr Searcher::mayBeBad(RangeEmitter ranges) {
  Expr any = constant(b, b.getI1Type(), 0);
  for (const Hazard *hazard : hazards)
    any = any | ranges.of(hazard->isBad).high;
  return any;
}

Box Searcher::boxOf(std::optional<Expr> side) {
  Box box;
  for (auto [axis, first] : llvm::enumerate(low))
    box.push_back({first, side && llvm::is_contained(tiled, axis)
                              ? min(first + *side, space.sizes[axis]) - 1
                              : first});
  return box;
}

/// Returns whether the call has failed.
Expr Searcher::requireAtPoint() {
  RangeEmitter point(b, values, boxOf(std::nullopt));
  for (const Hazard *hazard : hazards) {
    Expr isGood = !point.of(hazard->isBad).low;
    hazard->require(b, isGood, llvm::map_to_vector(hazard->values, [&](Expr x) {
                      return point.of(x).low;
                    }));
  }
  return mayBeBad(point);
}

/// Moves to the next part of the box that is twice as large. After the last, it
/// moves to that box, and returns true.
Expr Searcher::stepToSibling(Expr side) {
  Expr carries = constant(b, b.getI1Type(), 1);
  for (size_t axis : llvm::reverse(tiled)) {
    Expr first = low[axis] & (side ^ -1), second = low[axis] + side;
    Expr steps = carries & equal(first, low[axis]);
    steps = steps & (second < space.sizes[axis]);
    low[axis] = select(steps, second, select(carries, first, low[axis]));
    carries = carries & !steps;
  }
  return carries;
}

/// Depth first, and with no stack: a box's side and place name its parent.
void Searcher::searchTile() {
  if (tiled.empty()) {
    requireAtPoint();
    return;
  }
  Expr side = indexConstant(b, space.tile);
  Expr isSettled = constant(b, b.getI1Type(), 0);
  auto test = [&] {
    isSettled = !mayBeBad({b, values, boxOf(side)});
    Expr isPoint = equal(side, 1), isInDoubt = !isSettled;
    side = select(isInDoubt, max(side >> 1, 1), side);
    ifThen(isInDoubt & isPoint, {side, isSettled}, [&] {
      side = select(requireAtPoint(), space.tile, side);
      isSettled = isSettled.like(1);
    });
  };
  whileLoop(
      b, {low, side, isSettled}, [&] { return side <= space.tile; },
      [&] {
        ifThen(!isSettled, {side, isSettled}, test);
        ifThen(isSettled, {low, side, isSettled}, [&] {
          isSettled = stepToSibling(side);
          side = select(isSettled | equal(side, space.tile), side << 1, side);
        });
      });
}

void Searcher::run(Block &block) {
  Expr isNeeded = constant(b, b.getI1Type(), 1);
  Box whole;
  for (Expr size : space.sizes) {
    isNeeded = isNeeded & (size > 0);
    whole.push_back({indexConstant(b, 0), max(size - 1, 0)});
  }
  RangeEmitter onHost(b, values, whole);
  for (ReadOp read : block.getOps<ReadOp>())
    onHost.ignore(read);
  for (Value argument : block.getArguments())
    if (Value capture = values.getCapture(argument);
        capture && dependsOnData(capture))
      onHost.ignore(argument);
  isNeeded = isNeeded & mayBeBad(onHost);
  if (isNeeded.asConstant() == 0)
    return;

  auto stepOf = [&](size_t axis) {
    return llvm::is_contained(tiled, axis) ? space.tile : 1;
  };
  Exprs counts;
  for (size_t axis : used)
    counts.push_back(ceilDiv(space.sizes[axis], stepOf(axis)));
  Expr tasks = counts.empty() ? indexConstant(b, 1) : product(counts);
  forEachTask(select(isNeeded, tasks, 0), [&](Expr task) {
    for (auto [axis, place] : llvm::zip(used, delinearize(task, counts)))
      low[axis] = place * stepOf(axis);
    searchTile();
  });
}

void emitSearch(Builder &b, RegionValues &values, Block &block,
                const SearchSpace &space, ArrayRef<Hazard> hazards) {
  std::map<SmallVector<size_t>, SmallVector<const Hazard *>> groups;
  for (const Hazard &hazard : hazards) {
    if (values.getBounds(hazard.isBad).umax().isZero())
      continue;
    SmallVector<size_t> used;
    for (auto [axis, coordinate] : llvm::enumerate(values.getCoordinates()))
      if (values.uses(hazard.isBad, coordinate))
        used.push_back(axis);
    groups[used].push_back(&hazard);
  }
  for (const auto &[used, group] : groups)
    inCheckRegion(b,
                  [&] { Searcher(b, values, space, group, used).run(block); });
}

} // namespace attn
