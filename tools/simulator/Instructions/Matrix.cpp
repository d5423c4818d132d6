//===- Matrix.cpp - mma.sync, ldmatrix and stmatrix -----------------------===//

#include "Instructions/Decoders.h"
#include "Instructions/Fragments.h"
#include "Machine/Addressing.h"
#include "Machine/Warp.h"

#include <cstring>

using namespace sim;

static Action decodeMma(Statement &s) {
  s.require({"sync", "aligned", "row", "col", "f32", "f32"});
  s.setCollective();
  Type type = s.takeType();
  s.check(s.takeType() == type &&
          (type == f16 || type == bf16 || type == tf32));
  s.require({type == tf32 ? "m16n8k8" : "m16n8k16"});
  auto d = s.vector(4), a = s.vector(4), b = s.vector(2), c = s.vector(4);
  return [=](Warp &warp) {
    checkWholeWarp(warp);
    MatrixA left = unpackA({warp.read32(a[0]), warp.read32(a[1]),
                            warp.read32(a[2]), warp.read32(a[3])},
                           type);
    MatrixB right = unpackB({warp.read32(b[0]), warp.read32(b[1])}, type);
    multiplyAdd(warp, left, right, type, c, d);
  };
}

/// Lane 8i + r gives the address of row r of tile i.
static void moveTiles(Warp &warp, const Address &address,
                      std::span<const Operand> tiles, bool transposed,
                      Direction direction) {
  constexpr unsigned rowSize = SharedMemory::chunkSize;
  checkWholeWarp(warp);
  Request request = resolveIn(Space::Shared, warp, address, rowSize);
  request.lanes = allLanes >> (warpSize - tiles.size() * tileRows);
  count(warp, request);

  auto orient = [&](const Tile &t) { return transposed ? transpose(t) : t; };
  unsigned lane = 0;
  for (Operand operand : tiles) {
    bool loads = direction == Direction::Read;
    Tile tile = loads ? Tile() : orient(warp.read32(operand));
    for (unsigned word = 0; word < warpSize; word += wordsPerTileRow) {
      std::byte *row = locate(warp, request, lane++, direction);
      if (loads)
        std::memcpy(&tile[word], row, rowSize);
      else
        std::memcpy(row, &tile[word], rowSize);
    }
    if (loads)
      warp.write32(operand, orient(tile));
  }
}

static Action decodeTileMove(Statement &s, Direction direction) {
  s.require({"sync", "aligned", "m8n8", "b16"});
  s.setCollective();
  bool transposed = s.take("trans");
  unsigned count = s.take("x4") ? 4 : s.take("x2") ? 2 : 1;
  s.check(count > 1 || s.take("x1"));
  std::vector<Operand> tiles;
  if (direction == Direction::Read)
    tiles = s.vector(count);
  Address address = s.address(s.takeSpace());
  if (direction == Direction::Write)
    tiles = s.vector(count);
  return [=](Warp &warp) {
    moveTiles(warp, address, tiles, transposed, direction);
  };
}

Action sim::decodeMatrix(Statement &s) {
  if (s.name() == "mma")
    return decodeMma(s);
  if (s.name() == "ldmatrix")
    return decodeTileMove(s, Direction::Read);
  if (s.name() != "stmatrix")
    return {};
  s.needsHopper();
  return decodeTileMove(s, Direction::Write);
}
