// What the emitters know about a CPU: its vector and matrix units.

#ifndef ATTN_BACKEND_CPU_SIMD_H
#define ATTN_BACKEND_CPU_SIMD_H

#include "lib/Target/Target.h"

namespace attn::cpu {

constexpr int64_t cacheLineBits = 512;

struct Simd {
  static Simd of(const Target &target);

  bool hasTilesFor(mlir::Type element) const {
    return element.isBF16() ? hasBf16Tiles : element.isF16() && hasF16Tiles;
  }

  /// f32 values in a vector register.
  int64_t lanes = 4;
  int64_t registers = 16;
  bool hasFma = false;
  /// Masked loads and stores of every element type are single instructions.
  bool hasMasks = false;
  /// The instruction is there, and beats widening bf16 to f32.
  bool hasFastBf16Dot = false, hasFastBfmmla = false;
  /// AMX multiplies tiles of this type.
  bool hasBf16Tiles = false, hasF16Tiles = false;
  /// False for the code that runs where the system refuses AMX.
  bool mayUseTiles = true;
  /// x86 adds up the products of unsigned and signed bytes in twos, or fours.
  bool hasBytePairs = false, hasByteDots = false;
  /// One vector can choose the lanes of another.
  bool hasPermute = false;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_SIMD_H
