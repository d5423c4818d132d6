//===- Fragments.cpp - Matrices spread over a warp ------------------------===//

#include "Instructions/Fragments.h"

#include "Instructions/Fp8.h"
#include "PTX/Fault.h"

#include <algorithm>
#include <numeric>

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

/// Calls `visit(tile, row, column, value)` for each element of tiles of fp8.
static void forEachByte(std::span<const Tile> tiles, Type type, auto visit) {
  for (size_t i = 0; i < tiles.size(); ++i) {
    auto bytes = std::bit_cast<std::array<uint8_t, 128>>(tiles[i]);
    for (size_t at = 0; at < bytes.size(); ++at)
      visit(i, at / 16, at % 16, fromFp8(bytes[at], type));
  }
}

MatrixA sim::unpackA(const std::array<Tile, 4> &tiles, Type type) {
  MatrixA a;
  if (type.isFp8()) {
    forEachByte(tiles, type, [&](size_t i, size_t row, size_t k, float x) {
      a[i % 2 * tileRows + row][i / 2 * 16 + k] = x;
    });
    return a;
  }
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
  if (type.isFp8()) {
    forEachByte(tiles, type, [&](size_t i, size_t n, size_t k, float x) {
      b[i * 16 + k][n] = x;
    });
    return b;
  }
  for (size_t i = 0; i < tiles.size(); ++i) {
    Elements elements = widen(tiles[i], type);
    for (size_t k = 0; k < tileRows; ++k)
      for (size_t n = 0; n < tileRows; ++n)
        b[i * tileColumns(type) + k][n] = elements[n][k];
  }
  return b;
}

/// Hopper aligns the 32 products of fp8 and the sum so far to the largest of
/// them, and keeps 14 bits of each and of the result. The ISA does not say so;
/// DeepSeek-V3's report (section 3.5.2) does.
static float addInFewBits(float sum, const std::array<float, 32> &row,
                          const MatrixB &b, size_t column) {
  constexpr uint32_t exponentBits = 0x7f800000, keptBits = ~uint32_t{0x3ff};
  std::array<float, 33> terms;
  for (size_t k = 0; k < row.size(); ++k)
    terms[k] = row[k] * b[k][column];
  terms.back() = sum;
  uint32_t top = std::bit_cast<uint32_t>(0x1p-64F);
  for (float term : terms)
    top = std::max(top, std::bit_cast<uint32_t>(term) & exponentBits);
  if (top == exponentBits)
    return std::accumulate(terms.begin(), terms.end(), 0.F);
  float unit = std::bit_cast<float>(top) * 0x1p-13F, inverse = 1 / unit;
  int32_t units = 0;
  for (float term : terms)
    units += static_cast<int32_t>(term * inverse);
  return std::bit_cast<float>(
      std::bit_cast<uint32_t>(static_cast<float>(units) * unit) & keptBits);
}

void sim::multiplyAdd(Registers &registers, const MatrixA &a, const MatrixB &b,
                      Type type, std::span<const Operand> c,
                      std::span<const Operand> d) {
  if (type.isFp8()) {
    for (size_t i = 0; i < d.size(); ++i) {
      auto sums = std::bit_cast<Lanes<float>>(registers.read32(c[i]));
      for (size_t lane = 0; lane < warpSize; ++lane)
        sums[lane] = addInFewBits(sums[lane], a[i / 2 * tileRows + lane / 4], b,
                                  lane % 4 * 2 + i % 2);
      registers.write32(d[i], std::bit_cast<Tile>(sums));
    }
    return;
  }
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
