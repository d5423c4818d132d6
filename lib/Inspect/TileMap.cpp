#include "lib/Inspect/TileMap.h"

#include "lib/Emit/MoveToBuffers.h"
#include "lib/Fusion/PeelMasks.h"
#include "lib/Inspect/Scenario.h"
#include "lib/Target/KernelABI.h"
#include "lib/Tiling/MaskAnalysis.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

static constexpr int64_t kMaxRows = 32, kMaxColumns = 64;
/// Counting more would take longer than a person waits.
static constexpr int64_t kMaxTiles = 1 << 26, kMaxQueryTiles = 1 << 14;

using Keys = std::pair<int64_t, int64_t>;

/// A copy of `op` as the tiler analyses it: on buffers, and with finite
/// masks taken for masks.
static OwningOpRef<AttentionOp> relax(Builder &b, AttentionOp op) {
  auto copy = cast<AttentionOp>(moveToBuffers(cast<AttentionOp>(b.clone(*op))));
  peelFiniteMask(copy);
  return copy;
}

static llvm::Error refuseUnknown(Value bound, Evaluator &numbers) {
  auto function = bound.getParentRegion()->getParentOfType<func::FuncOp>();
  for (Variable variable : numbers.findMissing(bound))
    return llvm::createStringError(
        fmt::format("they depend on '{0}'; add --inputs={0}=N",
                    getInputName(function, variable.first)));
  return llvm::createStringError("they depend on a tensor's data");
}

static llvm::Expected<SmallVector<Keys>> evaluate(ArrayRef<Interval> intervals,
                                                  Evaluator &numbers) {
  SmallVector<Keys> sorted;
  for (auto [begin, end] : intervals) {
    for (Value bound : {begin, end})
      if (!numbers.valueOf(bound))
        return refuseUnknown(bound, numbers);
    sorted.emplace_back(*numbers.valueOf(begin.value()),
                        *numbers.valueOf(end.value()));
  }
  llvm::sort(sorted);
  return sorted;
}

/// Cuts the keys of one tile of queries as KeyPlan does: each interval into
/// tiles from its own beginning. Returns that row of the picture.
static std::string addRow(TileMap &map, ArrayRef<Keys> possible,
                          ArrayRef<Keys> certain, int64_t queries, int64_t keys,
                          int64_t keyTile) {
  std::string row(llvm::divideCeil(keys, map.cellKeys), '.');
  int64_t done = 0, visited = 0;
  for (auto [first, last] : possible)
    for (int64_t begin = std::max(first, done); begin < last; begin = done) {
      done = std::min(begin + keyTile, last);
      bool isFull = llvm::any_of(certain, [&](Keys sure) {
        return sure.first <= begin && done <= sure.second;
      });
      ++(isFull ? map.full : map.partial);
      ++visited;
      map.scores += static_cast<double>(queries) * (done - begin);
      char &cell = row[(begin + done - 1) / 2 / map.cellKeys];
      cell = isFull && cell != '+' ? '#' : '+';
    }
  map.skipped +=
      std::max<int64_t>(llvm::divideCeilSigned(keys, keyTile) - visited, 0);
  return row;
}

llvm::Expected<TileMap> TileMap::get(AttentionOp op, ScheduleAttr schedule,
                                     Evaluator &numbers) {
  Builder b(op.getLoc(), op);
  AttentionSizes sizes(b, op);
  for (Value size : {sizes.queries, sizes.keys})
    if (!numbers.valueOf(size))
      return refuseUnknown(size, numbers);
  int64_t queries = *numbers.valueOf(sizes.queries.value());
  int64_t keys = *numbers.valueOf(sizes.keys.value());
  int64_t queryTile = schedule.getQueryTile(), keyTile = schedule.getKeyTile();
  int64_t rows = llvm::divideCeil(queries, queryTile);
  int64_t columns = llvm::divideCeil(keys, keyTile);
  if (rows > kMaxQueryTiles || rows * columns > kMaxTiles)
    return llvm::createStringError("they are too many to count");

  auto placeholder = [&] {
    return Expr(
        b, UnrealizedConversionCastOp::create(b, b.getIndexType(), ValueRange())
               .getResult(0));
  };
  Expr zero = indexConstant(b, 0);
  Box box(op.getRank() - 1, {zero, zero});
  box.back() = {placeholder(), placeholder()};
  TileMap map;
  VisibleKeys visible = {{{zero, sizes.keys}}, {{zero, sizes.keys}}};
  OwningOpRef<AttentionOp> relaxed = relax(b, op);
  if (!relaxed->getMask().empty()) {
    MaskAnalysis mask(*relaxed);
    visible = mask.emitIntervals(box, sizes.keys);
    map.isTested = mask.needsTileTests();
  }

  map.cellQueries = queryTile * llvm::divideCeil(rows, kMaxRows);
  map.cellKeys =
      keyTile * std::max<int64_t>(llvm::divideCeil(columns, kMaxColumns), 1);
  for (int64_t first = 0; first < queries; first += queryTile) {
    int64_t count = std::min(queryTile, queries - first);
    numbers.bind(box.back().low, first);
    numbers.bind(box.back().high, first + count - 1);
    SmallVector<Keys> possible, certain;
    if (llvm::Error error =
            evaluate(visible.possible, numbers).moveInto(possible))
      return error;
    if (llvm::Error error =
            evaluate(visible.certain, numbers).moveInto(certain))
      return error;
    std::string row = addRow(map, possible, certain, count, keys, keyTile);
    if (first % map.cellQueries == 0)
      map.picture.push_back(row);
    for (auto [cell, added] : llvm::zip(map.picture.back(), row))
      cell = cell == added ? cell : '+';
  }
  return map;
}

} // namespace attn
