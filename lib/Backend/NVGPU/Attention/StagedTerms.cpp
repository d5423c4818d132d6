#include "lib/Backend/NVGPU/Attention/StagedTerms.h"

#include "lib/Backend/NVGPU/Attention/TableRows.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn::nvgpu {

StagedTerms::StagedTerms(StagingPlan staging, Exprs origin, Locate locate,
                         Expr first, Expr lane, ArrayRef<Exprs> rows)
    : plan(std::move(staging)), tileOrigin(std::move(origin)),
      locate(std::move(locate)), first(first), lane(lane),
      count(plan.code.rowsPerWarp) {
  if (plan.rowTerms.empty())
    return;
  Builder &b = lane.builder();
  SmallVector<Exprs> values(rows.size());
  for (Exprs &own : values)
    for (Value term : plan.rowTerms)
      own.push_back(constant(b, term.getType(), 0));
  // Without any key, a table may be empty.
  ifThen(Expr(b, plan.code.steps) > 0, values, [&] {
    for (auto [row, own] : llvm::zip(rows, values))
      for (auto [term, value] : llvm::zip(plan.rowTerms, own))
        value = plan.code.evaluate(term, row, lane.like(0));
  });
  rowValues = values;
}

Expr StagedTerms::offsetOf(const Stage &stage) const {
  Expr warp = plan.code.sharesRows ? threadIndex(lane.builder()) / warpSize
                                   : first / count;
  return warp * stage.warpBytes + stage.offset;
}

static void ifNeeded(const Stage &stage, const KeyTile &keys,
                     function_ref<void()> body) {
  ifThen(stage.isForMaskAlone ? !keys.unmasked : keys.unmasked.like(1), {},
         body);
}

void StagedTerms::fillLines(const KeyTile &keys) const {
  Builder &b = lane.builder();
  for (const Stage &stage : plan.stages) {
    if (stage.kind == Stage::Rows)
      continue;
    ifNeeded(stage, keys, [&] {
      Expr own = stage.isForMaskAlone ? unhoistable(lane) % warpSize : lane;
      Exprs values;
      for (int start = 0; start < stage.length; start += warpSize) {
        Expr key = own + start;
        Exprs row = tileOrigin;
        if (stage.kind == Stage::Diagonals) {
          // Each diagonal is met on the top or the left edge of the warp's
          // rows.
          row.back() = row.back() + first + max(count - 1 - key, 0);
          key = max(key - (count - 1), 0);
        }
        values.push_back(
            plan.code.evaluate(stage.terms.front(), row, keys.begin + key)
                .to(stage.stored));
      }
      syncWarp(b);
      Expr slot = offsetOf(stage) + own * stage.elementBytes();
      for (auto [i, value] : llvm::enumerate(values))
        store(sharedPointer(slot + i * warpSize * stage.elementBytes()), value);
      syncWarp(b);
    });
  }
}

void StagedTerms::requestRows(Expr step) const {
  if (!plan.has(Stage::Rows))
    return;
  Builder &b = lane.builder();
  syncWarp(b);
  ifThen(step < Expr(b, plan.code.steps).toI32(), {}, [&] {
    KeyTile keys = inlineTile(*plan.code.tiles, step);
    for (const Stage &stage : plan.stages)
      if (stage.kind == Stage::Rows)
        ifNeeded(stage, keys, [&] { copyRows(stage, keys); });
  });
}

void StagedTerms::copyRows(const Stage &stage, const KeyTile &keys) const {
  Builder &b = lane.builder();
  auto read = stage.terms.front().getDefiningOp<ReadOp>();
  Strided table(b, plan.code.evaluate(read.getTable(), tileOrigin, keys.begin));
  // One register then serves for all that depends on the thread.
  Expr place = unhoistable(first * warpSize + lane);
  auto indicesOf = [&](Expr row) {
    Exprs at = locate(place / warpSize + row), indices;
    for (auto [index, size] :
         llvm::zip(read.getIndices().drop_back(), table.sizes)) {
      Expr value = plan.code.evaluate(index, at, keys.begin);
      if (!value.type().isInteger(32))
        value = value.toIndex();
      indices.push_back(clamp(value, 0, size.to(value.type()) - 1));
    }
    return indices;
  };
  TableRows{table, indicesOf, layoutOf(stage), offsetOf(stage),
            place % warpSize}
      .copy(keys);
}

Expr StagedTerms::fetch(const Stage &stage, int row, int column,
                        Loaded &loaded) const {
  // Addresses that few tiles need do not deserve registers all through a loop.
  auto [entry, isNew] = loaded.try_emplace({&stage, -1, -1}, lane);
  if (isNew && stage.isForMaskAlone)
    entry->second = unhoistable(lane) % warpSize;
  Expr own = entry->second;
  Position<Expr> origin = FragmentLayout::originOf(own);
  int down = stage.kind == Stage::Keys ? 0 : FragmentLayout::rowOffset(row);
  int slot = FragmentLayout::columnOffset(column), bytes = stage.elementBytes();
  if (stage.kind == Stage::Diagonals)
    slot += count - 1 - std::exchange(down, 0);
  if (auto known = loaded.find({&stage, down, slot}); known != loaded.end())
    return known->second;

  Expr start = offsetOf(stage);
  if (stage.kind == Stage::Diagonals) {
    start = start + (origin.column - origin.row) * bytes;
    return loaded[{&stage, down, slot}] =
               load(advance(sharedPointer(start), slot * bytes), stage.stored);
  }
  if (stage.kind == Stage::Rows && bytes == 2) {
    Position<Expr> chunk = rowsFirstChunk(own);
    int top = down & ~15, left = slot & ~15;
    Exprs pairs = loadMatrices(
        sharedPointer(start + layoutOf(stage).offsetOf<Expr>(
                                  {TableRows::placeOf(chunk.row), chunk.column},
                                  {top, left / 8})));
    for (int i = 0; i < 8; ++i)
      loaded[{&stage, top + i / 2 % 2 * 8, left + i / 4 * 8 + i % 2}] =
          halfOf(pairs[i / 2], i % 2, stage.stored);
    return loaded[{&stage, down, slot}];
  }
  int even = slot & ~1, byte = even * bytes;
  Expr inRow = origin.column * bytes;
  if (stage.kind == Stage::Keys) {
    start = start + inRow;
  } else {
    start = start + inRow % chunkBytes +
            layoutOf(stage).offsetOf<Expr>(
                {TableRows::placeOf(origin.row), inRow / chunkBytes},
                {down, byte / chunkBytes});
    byte %= chunkBytes;
  }
  for (auto [i, value] : llvm::enumerate(
           load(advance(sharedPointer(start), byte), stage.stored, 2)))
    loaded[{&stage, down, even + i}] = value;
  return loaded[{&stage, down, slot}];
}

IRMapping StagedTerms::recall(Region &region, int row, int column,
                              Loaded &loaded) const {
  IRMapping values;
  if (!rowValues.empty())
    values.map(plan.rowTerms, unwrap(rowValues[row]));
  for (const Stage &stage : plan.stages)
    if (Value term = stage.termIn(region)) {
      Expr value = fetch(stage, row, column, loaded);
      Type type = term.getType();
      values.map(
          term,
          (type.isInteger(1) ? notEqual(value, 0) : value.to(type)).value());
      // A widening of bf16 has happened already.
      for (Operation *user : term.getUsers())
        if (isa<arith::ExtFOp>(user) &&
            user->getResult(0).getType() == value.type())
          values.map(user->getResult(0), value.value());
    }
  return values;
}

} // namespace attn::nvgpu
