// Two loops of tasks. In one a task owns a tile of queries and sums their dQ.
// In the other it owns a tile of keys and sums their dK and dV, over all the
// heads that share them. Both compute the scores, which makes seven products of
// five; but no two tasks add to one element, however many there are.

#include "dialect/MapTensors.h"
#include "dialect/ScoreRegions.h"
#include "dialect/Tensors.h"
#include "lib/Emit/Strided.h"
#include "lib/Tiling/ChooseSchedule.h"
#include "lib/Tiling/StoreRows.h"
#include "lib/Tiling/TileBackward.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
namespace {

/// Where tasks write a gradient: into it, or, if several have the same matrix,
/// into copies that are then added up.
class Matrices {
public:
  /// `tasks` has their number along each batch dimension.
  Matrices(Builder &b, Value gradient, ArrayRef<Expr> tasks);

  void addUp() const;

  /// Null if the gradient is.
  Value target;

private:
  Value gradient, copies;
  Expr isShared;
};

class ApartTiler {
public:
  ApartTiler(Backward &backward, const Backend &backend, StringRef overrides)
      : backward(backward), b(backward.b), backend(backend),
        overrides(overrides) {}

  LogicalResult emitLoops(Streamed streamed);

private:
  SmallVector<unsigned> findSums(Streamed streamed) const;
  void emitTasks(ScheduleAttr schedule, Streamed streamed, const Grid &grid,
                 KeyPlan &plan, Gradients to, ArrayRef<unsigned> sums);

  Backward &backward;
  Builder &b;
  const Backend &backend;
  StringRef overrides;
};

} // namespace

/// `buffer` with sizes and strides that only its last dimension knows.
static Value forgetShape(Builder &b, Value buffer, size_t rank) {
  Strided memory(b, buffer);
  memory.sizes.insert(memory.sizes.begin(), rank - memory.sizes.size(),
                      indexConstant(b, 1));
  memory.strides.insert(memory.strides.begin(), rank - memory.strides.size(),
                        indexConstant(b, 0));
  auto sizes = llvm::to_vector_of<OpFoldResult>(unwrap(memory.sizes));
  auto strides = llvm::to_vector_of<OpFoldResult>(unwrap(memory.strides));
  sizes.back() = b.getIndexAttr(shapeOf(buffer).back());
  strides.back() = b.getIndexAttr(1);
  return memref::ReinterpretCastOp::create(
      b, memory.base, OpFoldResult(memory.offset.value()), sizes, strides);
}

Matrices::Matrices(Builder &b, Value gradient, ArrayRef<Expr> tasks)
    : target(gradient), gradient(gradient) {
  if (!gradient || tasks.empty())
    return;
  Exprs own = sizesOf(b, gradient), sizes(tasks);
  own.insert(own.begin(), tasks.size() + 2 - own.size(), indexConstant(b, 1));
  isShared = notEqual(product(batchOf(own)), product(tasks));
  if (isShared.asConstant() == 0)
    return;
  sizes.append({atRows(own), atColumns(own)});

  // Heads are summed within a task, unless K and V group them differently. That
  // is too rare for a kernel of its own with f32 results.
  bool isBroadcast = false;
  for (auto [size, count] : llvm::zip(own, tasks.drop_back()))
    isBroadcast |= size.asConstant() == 1 && count.asConstant() != 1;
  if (isBroadcast || isShared.asConstant() == 1) {
    isShared = isShared.like(1);
    target = copies = allocateFloats(sizes);
    return;
  }
  atRows(sizes) = select(isShared, atRows(sizes), 0);
  copies = memref::AllocOp::create(b, getAsOpFoldResult(unwrap(sizes)),
                                   getElementTypeOrSelf(gradient));
  Value ifShared = forgetShape(b, copies, sizes.size());
  target = arith::SelectOp::create(b, isShared.value(), ifShared,
                                   forgetShape(b, gradient, sizes.size()));
}

void Matrices::addUp() const {
  if (!copies)
    return;
  Builder &b = isShared.builder();
  ifThen(isShared, {}, [&] {
    Exprs all = sizesOf(b, copies), own = sizesOf(b, gradient), sharers;
    size_t missing = all.size() - own.size();
    own.insert(own.begin(), missing, indexConstant(b, 1));
    for (auto [count, size] : llvm::zip(batchOf(all), own))
      sharers.push_back(count / max(size, 1));
    fillBuffer(b, gradient, [&] {
      Exprs element = getPoint(b, gradient);
      element.insert(element.begin(), missing, indexConstant(b, 0));
      Expr sum = f32Constant(b, 0);
      forLoop(b, 0, product(sharers), 1, sum, [&](Expr sharer) {
        Exprs at = element;
        for (auto [i, offset] : llvm::enumerate(delinearize(sharer, sharers)))
          at[i] = at[i] * sharers[i] + offset;
        sum = sum + load(copies, at).toF32();
      });
      return sum;
    });
  });
}

/// A sum that has keys but no queries goes with dK, and any other with dQ.
SmallVector<unsigned> ApartTiler::findSums(Streamed streamed) const {
  AttentionBackwardOp op = backward.op;
  SmallVector<unsigned> sums;
  for (AccumulateOp add : op.getDerivative().getOps<AccumulateOp>()) {
    RegionValues values(op.getDerivative(),
                        op.getProductCount() + kDerivativeFloats, op.getRank(),
                        op.getCaptures());
    bool hasQueries = llvm::any_of(add.getIndices(), [&](Value index) {
      return values.uses(index, values.getQuery());
    });
    if (hasQueries == (streamed == Streamed::Keys))
      sums.push_back(add.getSum());
  }
  return sums;
}

void ApartTiler::emitTasks(ScheduleAttr schedule, Streamed streamed,
                           const Grid &grid, KeyPlan &plan, Gradients to,
                           ArrayRef<unsigned> sums) {
  if (!to.query && !to.key && !to.value && sums.empty())
    return;
  for (unsigned number : sums)
    to.sums.push_back(backward.gradients.sums[number]);
  forEachTask(grid.countTiles(), [&](Expr task) {
    Exprs tile = grid.tileAt(task.toI32());
    Box rows = grid.rowsOf(tile);
    auto countOf = [](Range range) { return range.high - range.low + 1; };
    Expr count = countOf(rows.back());
    Value heads = grid.packsHeads() ? countOf(atRows(rows)).value() : Value();
    PartialBackwardOp partial = backward.emitPartial(
        schedule, streamed, to,
        llvm::map_to_vector(rows, [](Range row) { return row.low; }), count,
        plan.tilesOf(tile));
    if (heads)
      partial.getHeadsMutable().assign(heads);
    for (AccumulateOp add :
         llvm::to_vector(partial.getDerivative().getOps<AccumulateOp>()))
      if (const unsigned *own = llvm::find(sums, add.getSum());
          own != sums.end())
        add.setSum(own - sums.begin());
      else
        add.erase();
  });
}

LogicalResult ApartTiler::emitLoops(Streamed streamed) {
  const Buffers &buffers = backward.buffers;
  const Gradients &wanted = backward.gradients;
  bool streamsKeys = streamed == Streamed::Keys;
  SmallVector<unsigned> sums = findSums(streamed);
  if (sums.empty() &&
      (streamsKeys ? !wanted.query : !wanted.key && !wanted.value))
    return success();
  ScheduleAttr schedule = chooseBackwardSchedule(
      *backward.forward, backend, overrides, streamed, sums.size());
  if (!schedule)
    return failure();

  Grid grid = streamsKeys ? Grid(buffers, schedule, /*packsHeads=*/false)
                          : Grid::ofKeys(buffers, schedule);
  KeyPlan plan(backward.analyzeMask(streamed), grid,
               streamsKeys ? buffers.keys : buffers.rows.back(),
               streamsKeys ? schedule.getKeyTile() : schedule.getQueryTile(),
               TileTests::ByTiles);
  ArrayRef<Expr> batch = grid.getCounts().drop_back();
  Matrices query(b, streamsKeys ? wanted.query : Value(), batch);
  Matrices key(b, streamsKeys ? Value() : wanted.key, batch);
  Matrices value(b, streamsKeys ? Value() : wanted.value, batch);

  Gradients to = {query.target, key.target, value.target};
  int64_t width = shapeOf(buffers.key).back() + shapeOf(buffers.value).back();
  if (width * getElementTypeOrSelf(buffers.key).getIntOrFloatBitWidth() / 8 >
      backend.getTasks().gradientBytes)
    emitTasks(schedule, streamed, grid, plan,
              {.value = std::exchange(to.value, {})}, {});
  emitTasks(schedule, streamed, grid, plan, to, sums);
  for (const Matrices *matrices : {&query, &key, &value})
    matrices->addUp();
  return success();
}

LogicalResult tileBackwardApart(Backward &backward, const Backend &backend,
                                StringRef overrides) {
  for (Value sum : backward.gradients.sums)
    fillBuffer(backward.b, sum, [&] { return f32Constant(backward.b, 0); });
  ApartTiler tiler(backward, backend, overrides);
  return success(succeeded(tiler.emitLoops(Streamed::Queries)) &&
                 succeeded(tiler.emitLoops(Streamed::Keys)));
}

} // namespace attn
