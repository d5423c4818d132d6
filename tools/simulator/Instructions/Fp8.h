//===- Fp8.h - Floating-point numbers of one byte -------------------------===//

#ifndef SIMULATOR_INSTRUCTIONS_FP8_H
#define SIMULATOR_INSTRUCTIONS_FP8_H

#include "PTX/Types.h"

#include <algorithm>
#include <cmath>

namespace sim {

/// e5m2 is the upper byte of an f16. e4m3 has no infinity, and one NaN for each
/// sign.
inline float fromFp8(uint8_t bits, Type type) {
  if (type.kind == Type::E5M2)
    return fromF16(bits << 8);
  if ((bits & 0x7f) == 0x7f)
    return NAN;
  return fromF16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

/// Rounds to nearest, ties to even, and saturates to the largest finite number.
inline uint8_t toFp8(float value, Type type) {
  if (std::isnan(value))
    return 0x7f;
  bool isE4M3 = type.kind == Type::E4M3;
  int fraction = isE4M3 ? 3 : 2, lowest = isE4M3 ? -6 : -14;
  float size = std::min(std::abs(value), isE4M3 ? 448.F : 57344.F);
  int exponent = size == 0 ? lowest : std::max(std::ilogb(size), lowest);
  auto units =
      static_cast<int>(std::nearbyint(std::ldexp(size, fraction - exponent)));
  return (((exponent - lowest) << fraction) + units) |
         (std::signbit(value) ? 0x80 : 0);
}

} // namespace sim

#endif // SIMULATOR_INSTRUCTIONS_FP8_H
