#include "lib/Tiling/Grid.h"

#include "dialect/Tensors.h"
#include "lib/Emit/Strided.h"

using namespace mlir;

namespace attn {

/// Of a list for the batch dimensions and the queries.
static Expr &headsIn(Exprs &axes) { return axes[axes.size() - 2]; }

/// How many consecutive heads of the output read one head of `operand`.
static Expr countSharers(Expr heads, Value operand) {
  if (shapeOf(operand).size() < 3)
    return max(heads, 1);
  return max(heads / max(sizeOf(heads.builder(), {operand, kHeads}), 1), 1);
}

Buffers::Buffers(Builder &b, AttentionOp op)
    : query(applyLayout(b, op.getQuery(), op.getQueryLayout())),
      key(applyLayout(b, op.getKey(), op.getKeyLayout())),
      value(applyLayout(b, op.getValue(), op.getValueLayout())),
      output(applyLayout(b, op.getOutputs()[0], op.getOutputLayout())),
      pageTable(op.getPageTable()), rows(sizesOf(b, output)),
      keys(sizeOf(b, {key, kRows})), groupSize(indexConstant(b, 1)) {
  rows.pop_back();
  if (op.getOutputs().size() == 2)
    (op.getReduction() ? reduction : logSumExp) = op.getOutputs()[1];
  if (op.getOutputs().size() == 3) {
    shift = op.getOutputs()[1];
    sum = op.getOutputs()[2];
  }
  if (pageTable)
    keys = keys * sizeOf(b, {pageTable, 1});
  if (rows.size() < 2)
    return;
  Expr heads = headsIn(rows);
  Expr ofKey = countSharers(heads, key);
  Expr ofValue = countSharers(heads, value);
  Expr fewer = min(ofKey, ofValue);
  // The heads of a tile are neighbours in Q, too.
  Expr hasOwnQueries = equal(countSharers(heads, query), 1);
  groupSize =
      select(hasOwnQueries & equal(max(ofKey, ofValue) % fewer, 0), fewer, 1);
}

/// How many times `mebibytes` hold that many `rows` of both K and V.
static Expr countCached(const Buffers &buffers, Expr rows, int64_t mebibytes) {
  Builder &b = buffers.keys.builder();
  if (mebibytes == 0)
    return indexConstant(b, 1);
  Expr width = sizeOf(b, {buffers.key, kColumns});
  width = width + sizeOf(b, {buffers.value, kColumns});
  Expr bytes = rows * width *
               (getElementTypeOrSelf(buffers.key).getIntOrFloatBitWidth() / 8);
  return max((mebibytes << 20) / max(bytes, 1), 1);
}

Grid::Grid(ArrayRef<Expr> rows, unsigned tile, Term interleaved)
    : queries(rows.back()), queryTile(tile), counts(rows),
      interleaved(interleaved.materialize(queries.builder(), queries.type())) {
  counts.back() = ceilDiv(queries, queryTile);
}

Grid::Grid(const Buffers &buffers, ScheduleAttr schedule, bool packsHeads,
           std::optional<int64_t> enoughRows)
    : Grid(buffers.rows, schedule.getQueryTile(),
           countCached(buffers, buffers.keys, schedule.getCacheMib())) {
  tilesPerGroup = groupSize = buffers.groupSize;
  if (packsHeads && counts.size() >= 2) {
    Expr most = groupSize;
    if (enoughRows)
      most = ceilDiv(groupSize, max(groupSize * queries / *enoughRows, 1));
    headsPerTile = clamp(queryTile / max(queries, 1), 1, most);
    tilesPerGroup = ceilDiv(groupSize, *headsPerTile);
    headsIn(counts) = headsIn(counts) / groupSize * tilesPerGroup;
  }
  if (schedule.getCacheMib() != 0)
    interleaved = interleaved * tilesPerGroup;
}

Grid Grid::ofKeys(const Buffers &buffers, ScheduleAttr schedule) {
  Exprs rows = buffers.rows;
  Expr streamed = std::exchange(rows.back(), buffers.keys) * buffers.groupSize;
  Grid grid(rows, schedule.getKeyTile(),
            countCached(buffers, streamed, schedule.getCacheMib()));
  grid.rowsAreKeys = true;
  if (buffers.groupSize.asConstant() != 1) {
    grid.headsPerTile = grid.groupSize = buffers.groupSize;
    grid.tilesPerGroup = streamed.like(1);
    headsIn(grid.counts) = headsIn(grid.counts) / grid.groupSize;
  }
  return grid;
}

// Under a causal mask the last queries and the first keys take longest. Running
// them first leaves short tasks to fill the gaps at the end. So that there are
// many of those, a group with fewer matrices than the others comes first.
Exprs Grid::tileAt(Expr position) const {
  Exprs batch;
  for (Expr count : counts)
    batch.push_back(count.to(position.type()));
  Expr tiles = batch.pop_back_val();
  if (batch.empty())
    return {(rowsAreKeys ? position : tiles - 1 - position).toIndex()};

  Expr matrices = product(batch), group = position.like(1), members = group;
  if (interleaved.asConstant() != 1)
    group = min(interleaved, matrices.toIndex()).to(position.type());
  Expr tasks = group * tiles;
  Expr fromEnd = matrices * tiles - 1 - position;
  Expr after = fromEnd / tasks * group, local = fromEnd % tasks;
  if (interleaved.asConstant() != 1)
    members = min(group, matrices - after);
  Exprs tile = delinearize(matrices - 1 - after - local % members, batch);
  tile.push_back(rowsAreKeys ? tiles - 1 - local / members : local / members);
  return llvm::map_to_vector<4>(tile, std::mem_fn(&Expr::toIndex));
}

Range Grid::headsOf(Expr index) const {
  Expr group = index / tilesPerGroup * groupSize;
  Expr first = index % tilesPerGroup * *headsPerTile;
  Expr last = min(first + *headsPerTile, groupSize) - 1;
  return {group + first, group + last};
}

Box Grid::rowsOf(ArrayRef<Expr> tile) const {
  Box rows;
  for (Expr index : tile.drop_back())
    rows.push_back({index, index});
  if (packsHeads())
    rows.back() = headsOf(rows.back().low);
  Expr first = tile.back() * queryTile;
  rows.push_back({first, min(first + queryTile, queries) - 1});
  return rows;
}

} // namespace attn
