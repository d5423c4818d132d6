//===- TensorMaps.cpp - The driver call that encodes a tensor map ---------===//
//
// The checks are those that the driver's documentation lists.
//
//===----------------------------------------------------------------------===//

#include "Driver/Device.h"
#include "Machine/TensorMap.h"

#include <cstring>

using namespace sim;

template <typename... Args>
static void check(bool holds, fmt::format_string<Args...> format,
                  Args &&...args) {
  if (!holds)
    fail("cuTensorMapEncodeTiled: {}",
         fmt::format(format, std::forward<Args>(args)...));
}

/// `dataType` is a CUtensorMapDataType, from UINT8 to FLOAT32_FTZ.
static unsigned elementSize(unsigned dataType) {
  constexpr std::array sizes = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4};
  check(dataType < sizes.size(), "data type {} is not simulated", dataType);
  return sizes[dataType];
}

static void setDimension(TensorMap &map, unsigned dim, uint64_t size,
                         uint64_t stride, uint32_t box) {
  check(size >= 1 && size <= uint64_t{1} << 32,
        "dimension {} has size {}, outside 1 to 2^32", dim, size);
  check(dim == 0 || (stride % 16 == 0 && stride < uint64_t{1} << 40),
        "dimension {} has stride {}, not a multiple of 16 below 2^40", dim,
        stride);
  check(box >= 1 && box <= 256,
        "dimension {} has box size {}, outside 1 to 256", dim, box);
  map.sizes[dim] = size;
  map.strides[dim] = stride;
  map.box[dim] = box;
}

static void setSwizzle(TensorMap &map, unsigned mode) {
  check(mode <= 3, "swizzle mode {} is not simulated", mode);
  map.swizzleSpan = 16 << mode;
  uint64_t row = map.box[0] * map.strides[0];
  check(row % 16 == 0, "a row of the box is {} bytes, not a multiple of 16",
        row);
  check(mode == 0 || row <= map.swizzleSpan,
        "a row of the box is {} bytes, more than the swizzle's {}", row,
        map.swizzleSpan);
  check(row >= map.swizzleSpan,
        "rows narrower than their swizzle are not simulated");
}

DRIVER_API cuTensorMapEncodeTiled(void *encoded, unsigned dataType,
                                  uint32_t rank, uint64_t address,
                                  const uint64_t *sizes,
                                  const uint64_t *strides, const uint32_t *box,
                                  const uint32_t *elementStrides,
                                  unsigned interleave, unsigned swizzle,
                                  unsigned l2Promotion, unsigned fill) {
  return withContext(Result::InvalidValue, [&](Device &device) {
    check(device.chip.version >= 90, "sm_{} has no TMA", device.chip.version);
    check(reinterpret_cast<uintptr_t>(encoded) % TensorMap::alignment == 0,
          "the tensor map is not aligned to 64 bytes");
    check(rank >= 1 && rank <= TensorMap::maxRank, "rank {} is outside 1 to 5",
          rank);
    check(address != 0 && address % 16 == 0,
          "address {:#x} is null or not aligned to 16 bytes", address);
    check(l2Promotion <= 3, "there is no L2 promotion {}", l2Promotion);
    check(interleave == 0 && fill == 0,
          "interleaving and filling with NaN are not simulated");

    TensorMap map{};
    map.signature = TensorMap::validSignature;
    map.address = address;
    map.rank = rank;
    for (unsigned dim = 0; dim < rank; ++dim) {
      check(elementStrides[dim] == 1,
            "dimension {} has element stride {}; only 1 is simulated", dim,
            elementStrides[dim]);
      setDimension(map, dim, sizes[dim],
                   dim == 0 ? elementSize(dataType) : strides[dim - 1],
                   box[dim]);
    }
    setSwizzle(map, swizzle);
    std::memset(encoded, 0, TensorMap::opaqueSize);
    std::memcpy(encoded, &map, sizeof(map));
  });
}
