#include "lib/Backend/NVGPU/Attention/TableRows.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

int TableRows::elementBytes() const {
  return static_cast<int>(storageOf(table.elementType).getIntOrFloatBitWidth() /
                          8);
}

/// In the first panel.
Expr TableRows::chunkAt(Expr row, Expr column) const {
  return offset + layout.offsetOf<Expr>({placeOf(row), column}, {});
}

/// Few tiles need it, so no part of it deserves registers all through a loop.
Expr TableRows::startOf(Expr row) const {
  return table.offsetOf(llvm::map_to_vector(
      indicesOf(row), [](Expr index) { return unhoistable(index.toI32()); }));
}

void TableRows::copy(const KeyTile &keys) const {
  int bytes = elementBytes();
  Expr strides = table.offset.like(0);
  for (auto [size, stride] :
       llvm::zip(ArrayRef(table.sizes).drop_back(), table.strides))
    strides = strides | select(size > 1, stride, 0);
  Expr misfit = addressOf(table) | (table.offset | strides) * bytes;
  Expr isRegular =
      equal(misfit % chunkBytes, 0) & equal(table.strides.back(), 1);
  isRegular = isRegular & equal(keys.begin % (chunkBytes / bytes), 0);
  Expr isNear = equal(strides * bytes >> 32, 0);
  Expr width = table.sizes.back().toI32();
  ifThen(
      isRegular & isNear & (keys.begin <= width - length()), {},
      [&] { copyWholeChunks(keys); },
      [&] {
        ifThen(
            isRegular & (keys.end <= width), {}, [&] { copyChunks(keys); },
            [&] { copyElements(keys); });
      });
}

/// For nearly all tiles. Strides have 32 bits, so one instruction multiplies an
/// index and adds it to an address.
void TableRows::copyWholeChunks(const KeyTile &keys) const {
  int bytes = elementBytes(), chunks = layout.rowBytes / chunkBytes;
  int across = std::clamp(static_cast<int>(llvm::PowerOf2Ceil(chunks)), 2,
                          SwizzledLayout::chunksInPanel);
  Expr column = lane % across, row = lane / across;
  // Eight lanes write together, and rows 0 and 2 share no banks.
  if (across == 4)
    row = (row & 4) | (row & 1) << 1 | (row >> 1 & 1);
  Expr key = widenCoordinate(keys.begin + column * (chunkBytes / bytes));
  Expr start = globalPointer(table, table.offset + key);
  for (int top = 0; top < layout.rows; top += warpSize / across) {
    Expr source = start;
    Exprs indices = indicesOf(row + top);
    for (auto [index, stride] : llvm::zip(indices, table.strides)) {
      Expr step = widenCoordinate((stride * bytes).toI32());
      source = advance(source, (widenCoordinate(index) * step).toI64());
    }
    int near = top % SwizzledLayout::period;
    Expr target = sharedPointer(chunkAt(row | near, column));
    for (int left = 0; left < chunks; left += across) {
      Expr size = lane.like(chunkBytes);
      if (left + across > chunks)
        size = select(column < chunks - left, size, 0);
      copyChunkAsync(
          advance(target, layout.offsetOf<int>({}, {top - near, left})),
          advance(source, left * chunkBytes), size);
    }
  }
}

// Given a known count, ptxas would unroll the next two loops, and spill.

/// For the tile in which the table's rows end.
void TableRows::copyChunks(const KeyTile &keys) const {
  constexpr int across = SwizzledLayout::chunksInPanel;
  int bytes = elementBytes();
  Expr column = lane % across, byte = column * chunkBytes;
  Expr left = (keys.end - keys.begin) * bytes - byte;
  Expr rows = uniform(lane.like(layout.rows));
  forLoop(lane.builder(), 0, rows, warpSize / across, {}, [&](Expr top) {
    Expr row = lane / across + top;
    Expr source = advance(globalPointer(table, startOf(row)),
                          keys.begin.toI64() * bytes + byte.toI64());
    Expr target = sharedPointer(chunkAt(row, column));
    for (int panel = 0; panel < layout.panels(); ++panel) {
      int ahead = panel * SwizzledLayout::panelBytes;
      copyChunkAsync(advance(target, panel * layout.panelSize()),
                     advance(source, ahead),
                     clamp(left - ahead, 0, chunkBytes));
    }
  });
}

void TableRows::copyElements(const KeyTile &keys) const {
  int rowsAtOnce = length() > warpSize ? 1 : 2;
  Expr width = table.sizes.back().toI32();
  Expr rows = uniform(lane.like(layout.rows));
  forLoop(lane.builder(), 0, rows, rowsAtOnce, {}, [&](Expr top) {
    SmallVector<std::pair<Expr, Expr>> elements;
    for (int i = 0; i < rowsAtOnce; ++i) {
      Expr start = startOf(top + i);
      for (int left = 0; left < length(); left += warpSize) {
        Expr slot = min(lane + left, length() - 1);
        Expr key = min(keys.begin + slot, width - 1).toIndex();
        Expr byte = slot * elementBytes();
        Expr chunk =
            chunkAt(top + i, byte / chunkBytes % SwizzledLayout::chunksInPanel);
        Expr panel = byte / SwizzledLayout::panelBytes * layout.panelSize();
        elements.emplace_back(
            chunk + panel + byte % chunkBytes,
            load(globalPointer(table, start + key * table.strides.back()),
                 storageOf(table.elementType)));
      }
    }
    for (auto [place, element] : elements)
      store(sharedPointer(place), element);
  });
}

} // namespace attn::nvgpu
