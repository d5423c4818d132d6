// The conversions that LLVM calls where a CPU has no instruction for them.
// Compiler support libraries have these too, but only recent ones, and a kernel
// must link with any.
#include <stdint.h>

/// Rounds to the nearest 16-bit float with `Fraction` fraction bits, ties to
/// even.
template <int Fraction>
static uint16_t narrow(double value) {
  constexpr int kBias = (1 << (14 - Fraction)) - 1;
  constexpr uint64_t kInfinity = 0x7fff >> Fraction << Fraction;
  constexpr uint64_t kLeadingOne = uint64_t{1} << 52;

  auto bits = __builtin_bit_cast(uint64_t, value);
  uint64_t sign = bits >> 63 << 15;
  if (__builtin_isnan(value))
    return sign | kInfinity | 1 << (Fraction - 1);

  // A subnormal result has the smallest exponent and drops more bits.
  int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + kBias;
  int dropped = 52 - Fraction + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > 53)
    return sign;
  uint64_t significand = (bits & (kLeadingOne - 1)) | kLeadingOne;
  uint64_t isOdd = significand >> dropped & 1;
  uint64_t belowHalf = (uint64_t{1} << (dropped - 1)) - 1;
  uint64_t magnitude = (significand + belowHalf + isOdd) >> dropped;
  // The leading one, and any carry from rounding, add to the exponent.
  if (exponent > 1)
    magnitude += static_cast<uint64_t>(exponent - 1) << Fraction;
  return sign | (magnitude < kInfinity ? magnitude : kInfinity);
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

_Float16 __truncdfhf2(double value) {
  return __builtin_bit_cast(_Float16, narrow<10>(value));
}

__bf16 __truncdfbf2(double value) {
  return __builtin_bit_cast(__bf16, narrow<7>(value));
}

_Float16 __truncsfhf2(float value) { return __truncdfhf2(value); }

__bf16 __truncsfbf2(float value) { return __truncdfbf2(value); }

float __extendhfsf2(_Float16 value) {
  uint32_t bits = __builtin_bit_cast(uint16_t, value);
  uint32_t shifted = (bits & 0x7fff) << 13;
  // Scaling by the difference of the biases also normalises subnormals.
  float magnitude = (bits & 0x7c00) == 0x7c00
                        ? __builtin_bit_cast(float, shifted | 0x7f800000)
                        : __builtin_bit_cast(float, shifted) * 0x1p112F;
  return bits >> 15 ? -magnitude : magnitude;
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
