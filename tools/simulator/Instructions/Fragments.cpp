//===- Fragments.cpp - Matrices spread over a warp ------------------------===//

#include "Instructions/Fragments.h"

#include "PTX/Fault.h"

#include <algorithm>

using namespace sim;

using Halves = std::array<std::array<uint16_t, tileRows>, tileRows>;
/// A tile's elements; tf32 fills half of each row.
using Elements = std::array<std::array<float, tileRows>, tileRows>;

static unsigned tileColumns(Type type) { return 128 / type.bits; }

Tile sim::transpose(const Tile &tile) {
  auto from = std::bit_cast<Halves>(tile);
  Halves to;
  for (unsigned row = 0; row < tileRows; ++row)
    for (unsigned column = 0; column < tileRows; ++column)
      to[row][column] = from[column][row];
  return std::bit_cast<Tile>(to);
}

static Elements widen(const Tile &tile, Type type) {
  if (type == tf32) {
    Elements elements{};
    for (unsigned lane = 0; lane < warpSize; ++lane)
      elements[lane / wordsPerTileRow][lane % wordsPerTileRow] =
          std::bit_cast<float>(tile[lane] & tf32Mask);
    return elements;
  }
  auto halves = std::bit_cast<std::array<uint16_t, 64>>(tile);
  std::array<float, 64> values;
  if (type == f16)
    std::ranges::transform(halves, values.begin(), fromF16);
  else
    std::ranges::transform(halves, values.begin(), fromBF16);
  return std::bit_cast<Elements>(values);
}

MatrixA sim::unpackA(const std::array<Tile, 4> &tiles, Type type) {
  MatrixA a;
  for (size_t i = 0; i < tiles.size(); ++i) {
    Elements elements = widen(tiles[i], type);
    for (size_t row = 0; row < tileRows; ++row)
      std::ranges::copy(elements[row],
                        &a[i % 2 * tileRows + row][i / 2 * tileColumns(type)]);
  }
  return a;
}

MatrixB sim::unpackB(const std::array<Tile, 2> &tiles, Type type) {
  MatrixB b;
  for (size_t i = 0; i < tiles.size(); ++i) {
    Elements elements = widen(tiles[i], type);
    for (size_t k = 0; k < tileRows; ++k)
      for (size_t n = 0; n < tileRows; ++n)
        b[i * tileColumns(type) + k][n] = elements[n][k];
  }
  return b;
}

void sim::multiplyAdd(Registers &registers, const MatrixA &a, const MatrixB &b,
                      Type type, std::span<const Operand> c,
                      std::span<const Operand> d) {
  using Row = float __attribute__((vector_size(tileRows * sizeof(float))));
  std::array<Tile, 4> results;
  for (size_t half = 0; half < 2; ++half) {
    std::array<Row, tileRows> sums{};
    for (unsigned k = 0; k < 2 * tileColumns(type); ++k)
#pragma GCC unroll 8
      for (size_t row = 0; row < tileRows; ++row)
        sums[row] += a[half * tileRows + row][k] * std::bit_cast<Row>(b[k]);

    auto pairs = std::bit_cast<Lanes<std::array<float, 2>>>(sums);
    for (size_t odd = 0; odd < 2; ++odd) {
      auto add = [&](uint32_t addend, std::array<float, 2> pair) {
        return std::bit_cast<uint32_t>(std::bit_cast<float>(addend) +
                                       pair[odd]);
      };
      results[2 * half + odd] =
          mapLanes(add, registers.read32(c[2 * half + odd]), pairs);
    }
  }
  for (size_t i = 0; i < results.size(); ++i)
    registers.write32(d[i], results[i]);
}

void sim::checkWholeWarp(const Registers &registers) {
  if (registers.active != allLanes)
    fail("only lanes {:#010x} of the warp take part", registers.active);
}
