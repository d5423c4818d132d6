// The GPU layouts against their definitions in the PTX ISA, without any IR.

#include "lib/Backend/NVGPU/Layout.h"

#include <cstdio>
#include <set>
#include <utility>

using namespace attn::nvgpu;

static int failures = 0;

static void expect(bool holds, const char *claim) {
  if (!holds && failures++ < 10)
    std::printf("failed: %s\n", claim);
}

static void testFragment() {
  constexpr int rows = 32, columns = 24;
  constexpr FragmentLayout layout = FragmentLayout::forMatrix(rows, columns);
  std::set<std::pair<int, int>> covered;
  for (int lane = 0; lane < warpSize; ++lane)
    for (int i = 0; i < layout.rows; ++i)
      for (int j = 0; j < layout.columns; ++j) {
        Position<int> origin = FragmentLayout::originOf(lane);
        int row = origin.row + FragmentLayout::rowOffset(i);
        int column = origin.column + FragmentLayout::columnOffset(j);
        covered.emplace(row, column);
        int block = layout.registerOf(i, j) / 4,
            r = layout.registerOf(i, j) % 4;
        expect(row == block / 3 * 16 + lane / 4 + r / 2 * 8 &&
                   column == block % 3 * 8 + lane % 4 * 2 + r % 2,
               "registers are in the order of mma.sync's accumulators");
      }
  expect(std::ssize(covered) == std::ptrdiff_t{rows} * columns,
         "a warp holds every element");
}

/// Where TMA's 128-byte swizzle puts a chunk: bits 7 to 9 of the plain offset
/// flip bits 4 to 6.
static int swizzled(SwizzledLayout layout, int row, int chunk) {
  int plain = chunk / 8 * layout.panelSize() + row * 128 + chunk % 8 * 16;
  return plain ^ ((plain >> 7 & 7) << 4);
}

static void testLoadMatrices(Position<int> (*chunkOf)(int)) {
  constexpr SwizzledLayout layout{.rows = 48, .rowBytes = 320};
  for (int row = 0; row < layout.rows; row += 16)
    for (int chunk = 0; chunk * chunkBytes < layout.rowBytes; chunk += 2)
      for (int matrix = 0; matrix < 4; ++matrix) {
        std::set<int> bankGroups;
        for (int lane = 8 * matrix; lane < 8 * matrix + 8; ++lane) {
          Position<int> own = chunkOf(lane);
          int offset = layout.offsetOf(own, {row, chunk});
          expect(offset == swizzled(layout, row + own.row, chunk + own.column),
                 "offsets follow TMA's swizzle");
          bankGroups.insert(offset / chunkBytes % 8);
        }
        expect(bankGroups.size() == 8, "ldmatrix has no bank conflict");
      }
}

int main() {
  testFragment();
  testLoadMatrices(rowsFirstChunk<int>);
  testLoadMatrices(columnsFirstChunk<int>);
  return failures > 0;
}
