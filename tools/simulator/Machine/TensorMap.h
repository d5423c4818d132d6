//===- TensorMap.h - What TMA knows of a tensor ---------------------------===//

#ifndef SIMULATOR_MACHINE_TENSORMAP_H
#define SIMULATOR_MACHINE_TENSORMAP_H

#include <array>
#include <cstdint>

namespace sim {

/// The contents of the driver's opaque CUtensorMap. Dimension 0 is innermost.
struct TensorMap {
  static constexpr unsigned maxRank = 5, opaqueSize = 128, alignment = 64;
  static constexpr uint64_t validSignature = 0x70614d726f736e54;

  uint64_t signature;
  uint64_t address;
  std::array<uint64_t, maxRank> sizes;
  /// In bytes; the first is the size of an element.
  std::array<uint64_t, maxRank> strides;
  std::array<uint16_t, maxRank> box;
  uint8_t rank;
  /// As `swizzle` takes it.
  uint8_t swizzleSpan;
};

static_assert(sizeof(TensorMap) <= TensorMap::opaqueSize);

} // namespace sim

#endif // SIMULATOR_MACHINE_TENSORMAP_H
