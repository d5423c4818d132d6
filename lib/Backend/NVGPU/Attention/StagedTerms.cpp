#include "lib/Backend/NVGPU/Attention/StagedTerms.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn::nvgpu {

/// Half a warp loads 32 bytes from each of four rows, and the swizzle would put
/// neighbouring rows in the same banks. So they are stored two apart.
static Expr placeOf(Expr row) {
  return (row & ~7) | (row & 3) << 1 | (row >> 2 & 1);
}

static Expr byteIn(SwizzledLayout layout, Expr row, Expr byte) {
  Expr chunk = layout.offsetOf<Expr>(
      {placeOf(row), byte / chunkBytes % SwizzledLayout::chunksInPanel},
      {0, 0});
  return byte / SwizzledLayout::panelBytes * layout.panelSize() + chunk +
         byte % chunkBytes;
}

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
      Exprs values;
      for (int start = 0; start < stage.length; start += warpSize) {
        Expr key = lane + start;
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
      Expr own = offsetOf(stage) + lane * stage.elementBytes();
      for (auto [i, value] : llvm::enumerate(values))
        store(sharedPointer(own + i * warpSize * stage.elementBytes()), value);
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
  SwizzledLayout layout = layoutOf(stage);
  int bytes = stage.elementBytes();
  auto startOf = [&](Expr row) {
    Exprs at = locate(first + row), indices;
    for (auto [index, size] :
         llvm::zip(read.getIndices().drop_back(), table.sizes)) {
      Expr value = plan.code.evaluate(index, at, keys.begin);
      if (!value.type().isInteger(32))
        value = value.toIndex();
      indices.push_back(clamp(value, 0, size.to(value.type()) - 1));
    }
    return table.offsetOf(indices);
  };

  Expr misfit = table.offset;
  for (auto [size, stride] :
       llvm::zip(ArrayRef(table.sizes).drop_back(), table.strides))
    misfit = misfit | select(size > 1, stride, 0);
  misfit = addressOf(table) | misfit * bytes;
  Expr isRegular =
      equal(misfit % chunkBytes, 0) & equal(table.strides.back(), 1);
  Expr width = table.sizes.back().toI32();
  isRegular = isRegular & equal(keys.begin % (chunkBytes / bytes), 0) &
              (keys.end <= width);

  Expr own = unhoistable(lane);
  auto copyChunks = [&] {
    constexpr int across = SwizzledLayout::chunksInPanel;
    Expr column = own % across, byte = column * chunkBytes;
    Expr left = (keys.end - keys.begin) * bytes - byte;
    for (int top = 0; top < count; top += warpSize / across) {
      Expr row = own / across + top;
      Expr source = advance(globalPointer(table, startOf(row)),
                            keys.begin.toI64() * bytes + byte.toI64());
      Expr target = sharedPointer(
          offsetOf(stage) + layout.offsetOf<Expr>({placeOf(row), column}, {}));
      for (int panel = 0; panel < layout.panels(); ++panel) {
        int ahead = panel * SwizzledLayout::panelBytes;
        copyChunkAsync(advance(target, panel * layout.panelSize()),
                       advance(source, ahead),
                       clamp(left - ahead, 0, chunkBytes));
      }
    }
  };
  auto copyElements = [&] {
    // Given a known count, ptxas unrolls the loop and spills.
    constexpr int rowsAtOnce = 2;
    forLoop(b, 0, uniform(lane.like(count)), rowsAtOnce, {}, [&](Expr top) {
      SmallVector<std::pair<Expr, Expr>> elements;
      for (int i = 0; i < rowsAtOnce; ++i) {
        Expr start = startOf(top + i);
        for (int left = 0; left < stage.length; left += warpSize) {
          Expr slot = min(own + left, stage.length - 1);
          Expr key = min(keys.begin + slot, width - 1).toIndex();
          elements.emplace_back(
              byteIn(layout, top + i, slot * bytes),
              load(globalPointer(table, start + key * table.strides.back()),
                   stage.stored));
        }
      }
      for (auto [offset, element] : elements)
        store(sharedPointer(offsetOf(stage) + offset), element);
    });
  };
  ifThen(isRegular, {}, copyChunks, copyElements);
}

Expr StagedTerms::fetch(const Stage &stage, int row, int column,
                        Loaded &loaded) const {
  Position<Expr> origin = FragmentLayout::originOf(lane);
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
    Position<Expr> chunk = rowsFirstChunk(lane);
    int top = down & ~15, left = slot & ~15;
    Exprs pairs = loadMatrices(sharedPointer(
        start + layoutOf(stage).offsetOf<Expr>(
                    {placeOf(chunk.row), chunk.column}, {top, left / 8})));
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
                {placeOf(origin.row), inRow / chunkBytes},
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
