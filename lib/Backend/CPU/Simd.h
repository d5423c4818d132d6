// What the emitters know about a CPU: its vector unit.

#ifndef ATTN_BACKEND_CPU_SIMD_H
#define ATTN_BACKEND_CPU_SIMD_H

#include "lib/Target/Target.h"

namespace attn::cpu {

constexpr int64_t cacheLineBits = 512;

struct Simd {
  static Simd of(const Target &target);

  /// f32 values in a vector register.
  int64_t lanes = 4;
  int64_t registers = 16;
  bool hasFma = false;
  /// Masked loads and stores of every element type are single instructions.
  bool hasMasks = false;
  /// vdpbf16ps multiplies pairs of bf16 and adds them to f32.
  bool hasBf16Dot = false;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_SIMD_H
