//===- Types.h - PTX's types, and values across a warp --------------------===//

#ifndef SIMULATOR_PTX_TYPES_H
#define SIMULATOR_PTX_TYPES_H

#include <array>
#include <bit>
#include <cstdint>

namespace sim {

constexpr unsigned warpSize = 32;

/// One value for each thread of a warp.
template <typename T>
using Lanes = std::array<T, warpSize>;

using LaneMask = uint32_t;
constexpr LaneMask allLanes = ~LaneMask{0};

template <typename Function>
void forEachLane(LaneMask mask, Function function) {
  for (; mask != 0; mask &= mask - 1)
    function(static_cast<unsigned>(std::countr_zero(mask)));
}

/// Applies `function` in all lanes, active or not, so that the loop vectorises.
template <typename Function, typename... T>
auto mapLanes(Function function, const Lanes<T> &...inputs) {
  Lanes<decltype(function(inputs[0]...))> result;
  for (unsigned lane = 0; lane < warpSize; ++lane)
    result[lane] = function(inputs[lane]...);
  return result;
}

struct Type {
  enum Kind : uint8_t {
    Unsigned,
    Signed,
    Float,
    BFloat,
    TensorFloat,
    E4M3,
    E5M2
  };

  Kind kind;
  /// The width of one element.
  unsigned bits;
  /// 2 for a packed type such as f16x2.
  unsigned elements = 1;

  bool isInteger() const { return kind == Unsigned || kind == Signed; }
  bool isSigned() const { return kind == Signed; }
  bool isFp8() const { return kind == E4M3 || kind == E5M2; }
  unsigned bytes() const { return bits * elements / 8; }
  uint64_t mask() const { return ~uint64_t{0} >> (64 - bits); }
  bool operator==(const Type &) const = default;
};

constexpr Type pred{Type::Unsigned, 1};
constexpr Type u32{Type::Unsigned, 32};
constexpr Type s32{Type::Signed, 32};
constexpr Type u64{Type::Unsigned, 64};
constexpr Type f16{Type::Float, 16};
constexpr Type bf16{Type::BFloat, 16};
constexpr Type tf32{Type::TensorFloat, 32};
constexpr Type f32{Type::Float, 32};
constexpr Type f64{Type::Float, 64};

inline float fromF16(uint16_t bits) {
  return static_cast<float>(std::bit_cast<_Float16>(bits));
}

inline float fromBF16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

inline uint16_t toF16(float value) {
  return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
}

/// Rounds to nearest, ties to even.
inline uint16_t toBF16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  bool isNaN = (bits & 0x7fffffff) > 0x7f800000;
  return isNaN ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

/// The bits of an f32 that a tf32 keeps.
constexpr uint32_t tf32Mask = 0xffffe000;

} // namespace sim

#endif // SIMULATOR_PTX_TYPES_H
