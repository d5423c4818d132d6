#include "lib/Backend/NVGPU/Recurrence/ChunkMemory.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

Expr Floats::pointerTo(Expr row, Term column) const {
  return sharedPointer((row * columns + column) * 4 + offset);
}

Expr Floats::at(Expr row, Term column) const {
  return load(pointerTo(row, column), row.builder().getF32Type());
}

Exprs Floats::run(Expr row, Term column, int count) const {
  return load(pointerTo(row, column), row.builder().getF32Type(), count);
}

static SwizzledLayout tileLayout(const ChunkMemory &memory) {
  return {chunkTokens, memory.stagedWidth * 4};
}

ChunkMemory::ChunkMemory(const RecurrenceKind &kind)
    : kind(kind), warps(kind.valueWidth > 64 || kind.keyWidth > 128 ? 8 : 4),
      columnsOfWarp(kind.valueWidth > 128 ? 32 : 16),
      stagedWidth(static_cast<int>(
          llvm::alignTo(kind.keyWidth, gatesKeys() ? 64 : warpSize))) {
  auto take = [&](int size) { return std::exchange(bytes, bytes + size); };
  auto takeFloats = [&](int rows, int columns) {
    return Floats{take(rows * columns * 4), columns};
  };
  int tileSize = tileLayout(*this).size();
  queries.tile = take(tileSize);
  keys.tile = take(tileSize);
  addedKeys = gatesKeys() ? take(tileSize) : keys.tile;
  for (Factor *factor : {&queries, &keys}) {
    factor->dots = takeFloats(chunkTokens, chunkTokens);
    if (gatesKeys())
      factor->undecayed = takeFloats(chunkTokens, stagedWidth);
  }
  factors = takeFloats(chunkTokens, 2);

  int columns = static_cast<int>(llvm::alignTo(kind.valueWidth, warpSize));
  // Four more columns spread a fragment's tokens over the banks.
  output = takeFloats(chunkTokens, columns + 4);
  int gates = gatesKeys()                           ? stagedWidth
              : kind.gating == Gating::ValueChannel ? columns
                                                    : 1;
  decays = takeFloats(chunkTokens, gates);
  logs = takeFloats(chunkTokens, gates);
  totals = takeFloats(1, gates);
}

SharedTile ChunkMemory::tileAt(Builder &b, int offset) const {
  return {tileLayout(*this), i32Constant(b, offset), b.getF32Type()};
}

WarpProducts ChunkMemory::productsFor(const Factor &factor, Expr lane) const {
  bool isShort = !kind.elementType.isF32();
  return {lane, /*tf32=*/isShort && &factor == &queries,
          /*isRightExact=*/isShort && !gatesKeys()};
}

bool ChunkMemory::fits(int64_t available) const {
  constexpr int mostRegisters = 128;
  return padded(static_cast<int>(kind.keyWidth)) * columnsOfWarp <=
             mostRegisters * warpSize &&
         bytes <= available;
}

} // namespace attn::nvgpu
