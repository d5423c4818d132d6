// Where packed codes, their scales and their zero points lie.
//
// A column is a list of 32-bit words, and a *slab* interleaves the words of 16
// columns, so each lane of a register works on a column of its own and nothing
// has to be shuffled. It is the same for every CPU.

#ifndef ATTN_BACKEND_CPU_PRODUCT_CODES_LAYOUT_H
#define ATTN_BACKEND_CPU_PRODUCT_CODES_LAYOUT_H

#include "dialect/ProductOps.h"

#include <numeric>

namespace attn::cpu {

/// Numbers of one kind, from word `first` of each column on. The first of them
/// has the lowest bits.
struct Plane {
  int64_t perWord() const { return 32 / bits; }
  int64_t end() const {
    return first + llvm::divideCeilSigned(count, perWord());
  }

  int64_t first, bits, count;
};

struct CodeLayout {
  static constexpr int64_t slabColumns = 16;

  CodeLayout(const Codes &format, bool inputIsBytes)
      : format(format),
        scales{0, format.scale ? mlir::FloatType(format.scale).getWidth() : 32,
               format.scale ? format.blocks : 0},
        zeros{scales.end(), format.bits, format.zero ? 0 : format.blocks},
        totals{zeros.end(), 32, inputIsBytes && format.blocks == 1},
        codes{totals.end(), format.bits, format.blocks * format.block} {}

  /// Kernels unroll this many codes.
  int64_t getChunk() const { return std::gcd(format.block, 32); }
  int64_t countSlabWords() const { return codes.end() * slabColumns; }

  Codes format;
  /// A total is a column's sum of `code − zero`, which the zero point of an
  /// input multiplies.
  Plane scales, zeros, totals, codes;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_CODES_LAYOUT_H
