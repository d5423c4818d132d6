#include "lib/Tiling/Tiler.h"

#include "dialect/MapTensors.h"
#include "dialect/ScoreRegions.h"
#include "lib/Fusion/PeelMasks.h"
#include "lib/Sizes/Sizes.h"
#include "lib/Tiling/KeyPlan.h"
#include "lib/Tiling/MergeSplits.h"
#include "lib/Tiling/NarrowRegion.h"
#include "lib/Tiling/ProductBounds.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {
namespace {

/// With fewer keys, the merge costs more than tiles of several heads save.
constexpr int64_t kFewestKeysToPack = 256;

/// So many rows repay a pass over K and V. More would only leave fewer tasks,
/// where the keys are not split.
constexpr int64_t kEnoughRows = 32;

class Tiler {
public:
  Tiler(AttentionOp op, const Backend &backend, const Schedules &schedules)
      : op(op), backend(backend), tasks(backend.getTasks()),
        schedules(schedules), b(op.getLoc(), op), buffers(b, op) {}

  void run();

private:
  void emitPrefill(AttentionOp variant, Value rowMax);
  void emitShares(AttentionOp variant, ScheduleAttr schedule, const Grid &grid,
                  Expr splits, Value rowMax);
  void emitFewQueries(AttentionOp variant, Value rowMax);
  void emitManyQueries(AttentionOp variant, Value rowMax);
  void emitRedo(Value rowMax, Ceiling hidden);
  void emitTasks(AttentionOp variant, ScheduleAttr schedule, const Grid &grid,
                 const Destination &to,
                 function_ref<Expr(ArrayRef<Range>)> isNeeded = nullptr);
  void emitPartial(AttentionOp variant, ScheduleAttr schedule,
                   const Destination &to, ArrayRef<Expr> origin,
                   ArrayRef<Expr> extents, const KeyTiles &tiles);
  Value allocate(ArrayRef<Expr> leading, size_t dropped);
  Value allocateRows() { return allocate({}, 1); }
  Destination getOwnResults() const;

  AttentionOp op;
  const Backend &backend;
  Tasks tasks;
  Schedules schedules;
  Builder b;
  Buffers buffers;
};

} // namespace

/// An f32 buffer with the sizes `leading`, then the output's but its last
/// `dropped`.
Value Tiler::allocate(ArrayRef<Expr> leading, size_t dropped) {
  SmallVector<OpFoldResult> sizes;
  for (Expr size : leading)
    sizes.push_back(size.value());
  llvm::append_range(sizes,
                     memref::getMixedSizes(b, b.getLoc(), buffers.output));
  sizes.pop_back_n(dropped);
  return memref::AllocOp::create(b, sizes, b.getF32Type());
}

/// `extents` holds the number of queries, and then of heads if there are
/// several.
void Tiler::emitPartial(AttentionOp variant, ScheduleAttr schedule,
                        const Destination &to, ArrayRef<Expr> origin,
                        ArrayRef<Expr> extents, const KeyTiles &tiles) {
  // The epilogue is for whole rows, so with splits it follows their merge.
  ValueRange epilogueCaptures =
      to.splits ? ValueRange() : variant.getEpilogueCaptures();
  auto partial = PartialOp::create(
      b, buffers.query, buffers.key, buffers.value, buffers.pageTable,
      variant.getCaptures(), epilogueCaptures, to.output, to.statistics,
      unwrap(origin), extents[0],
      extents.size() > 1 ? extents[1].value() : Value(), tiles.count.toIndex(),
      variant.getScaleAttr(), schedule, op.getUnnormalizedAttr(),
      op.getReductionAttr(), op.getSegmentsAttr(), op.getValueInKeyAttr());

  auto copy = [&](Region &from, Region &own, unsigned firstCoordinate) {
    narrowRegion(from, own);
    if (to.splits && !own.empty())
      own.insertArgument(firstCoordinate, b.getI32Type(), b.getLoc());
  };
  copy(variant.getScore(), partial.getScore(), op.getProductCount());
  copy(variant.getMask(), partial.getMask(), 0);
  copy(variant.getWeight(), partial.getWeight(), 1);
  for (auto [from, own] :
       llvm::zip_first(variant.getLoadRegions(), partial.getLoadRegions()))
    narrowRegion(from, own);
  if (IRMapping copies; !to.splits)
    variant.getEpilogue().cloneInto(&partial.getEpilogue(), copies);
  writeTiles(b, tiles, partial.getKeys());
}

/// One of `splits` equal shares of the steps.
static KeyTiles takeShare(const KeyTiles &tiles, Expr split, Expr splits) {
  Expr share = ceilDiv(tiles.count, splits.toI32());
  Expr first = min(split.toI32() * share, tiles.count);
  return {min(share, tiles.count - first),
          [=](Expr step) { return tiles.at(step + first); }};
}

void Tiler::emitTasks(AttentionOp variant, ScheduleAttr schedule,
                      const Grid &grid, const Destination &to,
                      function_ref<Expr(ArrayRef<Range>)> isNeeded) {
  // Testing the tiles of all tasks would cost more than the few that are
  // needed.
  TileTests tests = tasks.areLight ? TileTests::ByTiles : TileTests::ByLists;
  KeyPlan plan(
      MaskAnalysis::of(variant.getMask(), op.getRank(), variant.getCaptures()),
      grid, buffers.keys, schedule.getKeyTile(),
      isNeeded ? TileTests::None : tests);
  Expr splits = to.splits.value_or(indexConstant(b, 1));
  forEachTask(grid.countTiles() * splits, [&](Expr task) {
    if (tasks.countIn32Bits)
      task = task.toI32();
    Expr parts = splits.to(task.type());
    Exprs tile = grid.tileAt(task / parts), origin;
    Box rows = grid.rowsOf(tile);
    KeyTiles tiles = plan.tilesOf(tile);
    if (to.splits) {
      origin.push_back((task % parts).toIndex());
      tiles = takeShare(tiles, origin.front(), splits);
    }
    for (const Range &range : rows)
      origin.push_back(range.low);
    Exprs extents;
    for (const Range &range :
         llvm::reverse(ArrayRef(rows).take_back(grid.packsHeads() ? 2 : 1)))
      extents.push_back(range.high - range.low + 1);

    ifThen(isNeeded ? isNeeded(rows) : constant(b, b.getI1Type(), 1), {},
           [&] { emitPartial(variant, schedule, to, origin, extents, tiles); });
  });
}

Destination Tiler::getOwnResults() const {
  if (buffers.reduction)
    return {buffers.output, {buffers.reduction}};
  if (buffers.shift)
    return {buffers.output, {buffers.shift, buffers.sum}};
  return {buffers.output};
}

/// Writes the op's results, and each row's highest score to `rowMax` if given.
void Tiler::emitPrefill(AttentionOp variant, Value rowMax) {
  Destination to = getOwnResults();
  if (rowMax || buffers.logSumExp)
    to.statistics = {rowMax ? rowMax : allocateRows(),
                     buffers.sum ? buffers.sum : allocateRows()};
  bool packsHeads =
      schedules.packsPrefill && buffers.groupSize.asConstant() != 1;
  emitTasks(variant, schedules.prefill,
            Grid(buffers, schedules.prefill, packsHeads, kEnoughRows), to);
  if (rowMax && buffers.shift)
    mapTensors(b, whole(rowMax), whole(buffers.shift),
               [](ArrayRef<Expr> x) { return x[0]; });
  if (buffers.logSumExp)
    mapTensors(b, {whole(to.statistics[0]), whole(to.statistics[1])},
               whole(buffers.logSumExp), [](ArrayRef<Expr> x) {
                 return (x[0] + log(x[1])).to(x[2].type());
               });
}

/// The same with each tile's keys cut into `splits` shares.
void Tiler::emitShares(AttentionOp variant, ScheduleAttr schedule,
                       const Grid &grid, Expr splits, Value rowMax) {
  Destination own = getOwnResults();
  if (splits.asConstant() == 1 && !rowMax && !buffers.logSumExp)
    return emitTasks(variant, schedule, grid, own);

  Destination parts = {allocate(splits, 0), {}, splits};
  size_t statistics = op.getUnnormalized() ? own.statistics.size() : 2;
  while (parts.statistics.size() < statistics)
    parts.statistics.push_back(allocate(splits, 1));
  emitTasks(variant, schedule, grid, parts);

  RowEpilogue epilogue(variant.getEpilogue(), variant.getEpilogueCaptures());
  if (op.getUnnormalized())
    return addSplits(parts, buffers, op.getReduction(), epilogue);
  bool byRows = !tasks.areLight;
  if (byRows && !rowMax)
    rowMax = allocateRows();
  averageSplits(parts, buffers, rowMax, epilogue, byRows);
}

void Tiler::emitFewQueries(AttentionOp variant, Value rowMax) {
  Grid grid(buffers, schedules.decode, /*packsHeads=*/true);
  Expr splits =
      backend.countSplits(grid.countTiles(), buffers.keys, schedules.decode);
  emitShares(variant, schedules.decode, grid, splits, rowMax);
}

void Tiler::emitManyQueries(AttentionOp variant, Value rowMax) {
  if (!schedules.shares)
    return emitPrefill(variant, rowMax);
  Grid packed(buffers, schedules.shares, /*packsHeads=*/true);
  Expr tiles = packed.countTiles();
  Expr splits = backend.countSplits(tiles, buffers.keys, schedules.shares);
  Expr unpacked =
      Grid(buffers, schedules.shares, /*packsHeads=*/false).countTiles();
  Expr gainsByPacking =
      (tiles < unpacked) & (buffers.keys >= kFewestKeysToPack);
  ifThen((splits > 1) | gainsByPacking, {},
         [&] { emitShares(variant, schedules.shares, packed, splits, rowMax); },
         [&] { emitPrefill(variant, rowMax); });
}

/// Recomputes, with the finite mask as plain arithmetic, each tile that has a
/// row whose scores did not dominate it. A left-padded batch has such rows.
void Tiler::emitRedo(Value rowMax, Ceiling hidden) {
  allowForProducts(op, buffers, hidden, rowMax);
  Destination to = getOwnResults();
  if (buffers.logSumExp)
    to.statistics = {allocateRows(), allocateRows()};
  auto hasLowRow = [&](ArrayRef<Range> rows) {
    Exprs at = llvm::map_to_vector<4>(rows, [](Range row) { return row.low; });
    Expr found = constant(b, b.getI1Type(), 0);
    forLoop(b, rows.back().low, rows.back().high + 1, 1, found,
            [&](Expr query) {
              at.back() = query;
              found = found | isLow(load(rowMax, at), hidden);
            });
    return found;
  };
  emitTasks(op, schedules.prefill,
            Grid(buffers, schedules.prefill, /*packsHeads=*/false), to,
            hasLowRow);
  if (buffers.logSumExp)
    mapTensors(
        b, {whole(rowMax), whole(to.statistics[0]), whole(to.statistics[1])},
        whole(buffers.logSumExp), [&](ArrayRef<Expr> x) {
          Expr redone = (x[1] + log(x[2])).to(x[3].type());
          return select(isLow(x[0], hidden), redone, x[3]);
        });
}

static StringRef describeSkipping(const MaskAnalysis &mask) {
  if (mask.hasIntervals() && mask.needsTileTests())
    return "skips the key tiles outside the mask's intervals, and those inside "
           "that a test at run time finds hidden";
  if (mask.hasIntervals())
    return "skips the key tiles outside the mask's intervals";
  if (mask.needsTileTests())
    return "skips the key tiles that a test at run time finds hidden";
  return "skips no key tiles: the mask has a float for each head, query and "
         "key, so testing a tile would cost as much as computing it";
}

/// A backward pass must round each product as this pass did, since exp makes
/// much of the last bit of a large score. Tensor cores always do.
static bool mustRoundAsPrefill(const Buffers &buffers, const Backend &backend) {
  return buffers.shift && !backend.getTasks().areLight;
}

Expr hasFewQueries(const Buffers &buffers, const Backend &backend,
                   const Schedules &schedules) {
  Expr queries = buffers.rows.back();
  if (mustRoundAsPrefill(buffers, backend))
    return constant(queries.builder(), queries.builder().getI1Type(), 0);
  int64_t most = backend.mostDecodedQueries(schedules.decode);
  Expr areFew = queries <= most;
  Expr areFewRows = queries * buffers.groupSize <= most;
  // Each of a group's tiles reads K and V again, so long ones want larger
  // tiles.
  if (schedules.shares)
    return areFew & (areFewRows | (buffers.keys < kFewestKeysToPack));
  if (!schedules.packsPrefill)
    return areFew;
  // Prefill is faster for a group's rows, but only decoding splits the keys.
  Expr tiles =
      Grid(buffers, schedules.decode, /*packsHeads=*/true).countTiles();
  return areFew & (areFewRows | (backend.countSplits(tiles, buffers.keys,
                                                     schedules.decode) > 1));
}

void Tiler::run() {
  // This copy hides the keys that a finite mask value only outweighs.
  OwningOpRef<AttentionOp> relaxed = op.clone();
  std::optional<Ceiling> hidden = peelFiniteMask(*relaxed);
  if (OpBuilder inside(op.getContext()); mustRoundAsPrefill(buffers, backend) &&
                                         !op.getScore().empty() &&
                                         relaxed->getScore().empty())
    addIdentityBody(inside, relaxed->getScore());
  Value rowMax = hidden ? allocateRows() : Value();
  if (!relaxed->getMask().empty())
    emitRemark(op.getLoc()) << describeSkipping(MaskAnalysis(*relaxed));

  ifThen(
      hasFewQueries(buffers, backend, schedules), {},
      [&] { emitFewQueries(*relaxed, rowMax); },
      [&] { emitManyQueries(*relaxed, rowMax); });
  if (hidden) {
    emitRemark(op.getLoc()) << "takes low finite scores for a mask, and redoes "
                               "the rows in which they could have weight";
    emitRedo(rowMax, *hidden);
  }
  op.erase();
}

LogicalResult tileAttention(AttentionOp op, const Backend &backend,
                            StringRef overrides) {
  FailureOr<Schedules> schedules = chooseSchedules(op, backend, overrides);
  if (failed(schedules))
    return failure();
  Tiler(op, backend, *schedules).run();
  return success();
}

} // namespace attn
