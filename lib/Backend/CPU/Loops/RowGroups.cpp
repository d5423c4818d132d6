#include "lib/Backend/CPU/Loops/RowGroups.h"

#include "lib/Lowering/Loops/LinalgTasks.h"
#include "mlir/Dialect/MemRef/Utils/MemRefUtils.h"

using namespace mlir;

namespace attn::cpu {

namespace {

/// Bounds the time that comparing the accesses takes.
constexpr size_t kMaxOps = 16;

struct Access {
  Value buffer;
  bool writes = false;
  /// The buffer's dimension for each row loop. Empty if one has none.
  SmallVector<unsigned> rows;
};

/// Two sizes are equal if these are: a number, an SSA value, or a dimension of
/// an argument.
using Size = std::pair<Value, int64_t>;

struct Footprint {
  SmallVector<Size> rows;
  SmallVector<Access> accesses;
};

} // namespace

static Size identify(Value buffer, int64_t dimension) {
  auto type = cast<MemRefType>(buffer.getType());
  if (!type.isDynamicDim(dimension))
    return {nullptr, type.getDimSize(dimension)};
  auto alloc = buffer.getDefiningOp<memref::AllocOp>();
  if (!alloc)
    return {buffer, dimension};
  Value size = alloc.getDynamicSizes()[type.getDynamicDimIndex(dimension)];
  if (auto dim = size.getDefiningOp<memref::DimOp>();
      dim && dim.getConstantIndex())
    return {dim.getSource(), *dim.getConstantIndex()};
  return {size, 0};
}

/// Nothing unless `op` has `depth` parallel loops and at most one inside them.
static std::optional<Footprint> getFootprint(linalg::LinalgOp op,
                                             size_t depth) {
  SmallVector<unsigned> loops = getLongLoops(op);
  if (loops.size() != depth && loops.size() != depth + 1)
    return std::nullopt;
  loops.truncate(depth);

  Footprint footprint;
  for (OpOperand &operand : op->getOpOperands()) {
    if (op.isScalar(&operand))
      continue;
    Access access{operand.get(), op.isDpsInit(&operand)};
    AffineMap map = op.getMatchingIndexingMap(&operand);
    for (unsigned loop : loops)
      if (auto at =
              map.getResultPosition(getAffineDimExpr(loop, op->getContext())))
        access.rows.push_back(*at);
    if (access.rows.size() != depth)
      access.rows.clear();
    if (access.writes && access.rows.empty())
      return std::nullopt;
    if (access.writes && footprint.rows.empty())
      for (unsigned dimension : access.rows)
        footprint.rows.push_back(identify(access.buffer, dimension));
    footprint.accesses.push_back(access);
  }
  op.getBlock()->walk([&](memref::LoadOp load) {
    footprint.accesses.push_back({load.getMemRef()});
  });
  return footprint;
}

static bool mayOverlap(Value lhs, Value rhs) {
  auto rootOf = [](Value view) -> Value {
    return memref::skipViewLikeOps(cast<MemrefValue>(view));
  };
  auto isDistinct = [](Value root) {
    if (Operation *op = root.getDefiningOp())
      return isa<memref::AllocOp, memref::GetGlobalOp>(op);
    return isa<func::FuncOp>(root.getParentBlock()->getParentOp());
  };
  lhs = rootOf(lhs), rhs = rootOf(rhs);
  return lhs == rhs || !isDistinct(lhs) || !isDistinct(rhs);
}

/// Adds `other` to `all`, if its op can join them.
static bool merge(Footprint &all, const Footprint &other) {
  bool hasSameRows = all.rows == other.rows;
  for (const Access &x : all.accesses)
    for (const Access &y : other.accesses) {
      if (x.buffer == y.buffer && x.rows == y.rows && !x.rows.empty())
        hasSameRows = true;
      else if ((x.writes || y.writes) && mayOverlap(x.buffer, y.buffer))
        return false;
    }
  if (hasSameRows)
    all.accesses.append(other.accesses);
  return hasSameRows;
}

RowGroup findRowGroup(linalg::LinalgOp op) {
  SmallVector<unsigned> loops = getLongLoops(op);
  RowGroup group{{op}, loops.size() - 1};
  if (loops.size() < 2 ||
      op.getIteratorTypesArray()[loops.back()] == utils::IteratorType::parallel)
    return group;
  std::optional<Footprint> all = getFootprint(op, group.depth);
  if (!all)
    return group;

  for (bool forward : {false, true}) {
    Operation *at = op;
    while ((at = forward ? at->getNextNode() : at->getPrevNode()) &&
           group.ops.size() < kMaxOps) {
      if (isMemoryEffectFree(at) || isa<memref::AllocOp>(at))
        continue;
      auto next = dyn_cast<linalg::LinalgOp>(at);
      std::optional<Footprint> own =
          next ? getFootprint(next, group.depth) : std::nullopt;
      if (!own || !merge(*all, *own))
        break;
      group.ops.insert(forward ? group.ops.end() : group.ops.begin(), next);
    }
  }
  return group;
}

} // namespace attn::cpu
