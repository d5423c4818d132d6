//===- Fragments.h - Matrices spread over a warp --------------------------===//
//
// Tensor cores work on tiles of 8 rows of 16 bytes. One register holds a tile:
// lane 4r + c has word c of row r, so the lanes in order are the tile in
// row-major order. An f32 accumulator tile takes two registers, for the even
// and the odd columns.
//
//===----------------------------------------------------------------------===//

#ifndef SIMULATOR_INSTRUCTIONS_FRAGMENTS_H
#define SIMULATOR_INSTRUCTIONS_FRAGMENTS_H

#include "Machine/Registers.h"

namespace sim {

constexpr unsigned tileRows = 8, wordsPerTileRow = 4;
using Tile = Lanes<uint32_t>;

/// Of a tile of 16-bit elements.
Tile transpose(const Tile &tile);

/// The 16 rows of A that a warp multiplies; only fp8 fills them.
using MatrixA = std::array<std::array<float, 32>, 16>;
/// Eight columns of B, a row for each k.
using MatrixB = std::array<std::array<float, 8>, 32>;

/// `tiles` are top left, bottom left, top right and bottom right.
MatrixA unpackA(const std::array<Tile, 4> &tiles, Type type);
/// The rows of `tiles` are columns of B: first its upper half, then its lower.
MatrixB unpackB(const std::array<Tile, 2> &tiles, Type type);

/// d = a × b + c, where `c` and `d` are four registers each.
void multiplyAdd(Registers &registers, const MatrixA &a, const MatrixB &b,
                 Type type, std::span<const Operand> c,
                 std::span<const Operand> d);

/// Tensor cores need all 32 lanes.
void checkWholeWarp(const Registers &registers);

} // namespace sim

#endif // SIMULATOR_INSTRUCTIONS_FRAGMENTS_H
