//===- Memory.cpp - Driver calls for device memory ------------------------===//

#include "Driver/Device.h"

#include <cstring>

using namespace sim;

DRIVER_API cuMemAlloc_v2(uint64_t *address, size_t size) {
  if (size == 0)
    return Result::InvalidValue;
  return withIdleDevice(Result::OutOfMemory, [&](Device &device) {
    *address = device.memory.reserve();
    device.memory.allocate(*address, size);
  });
}

/// A graph keeps the address, and allocates behind it at every launch.
DRIVER_API cuMemAllocAsync(uint64_t *address, size_t size, Stream *stream) {
  Result result = withContext(Result::InvalidValue, [&](Device &device) {
    *address = size == 0 ? 0 : device.memory.reserve();
  });
  if (result != Result::Success || size == 0)
    return result;
  return enqueue(stream, Result::OutOfMemory,
                 [size, at = *address](Device &device) {
                   device.memory.allocate(at, size);
                 });
}

DRIVER_API cuMemFreeAsync(uint64_t address, Stream *stream) {
  return enqueue(stream, Result::InvalidValue, [address](Device &device) {
    if (address != 0)
      device.memory.free(address);
  });
}

DRIVER_API cuMemFree_v2(uint64_t address) {
  return cuMemFreeAsync(address, nullptr);
}

/// Every pool is the device's memory.
DRIVER_API cuMemPoolCreate(GlobalMemory **pool, const int *properties) {
  return withDevice(Result::InvalidValue, [&](Device &device) {
    // CUmemPoolProps starts with allocType, handleTypes and location.
    constexpr int pinned = 1, onDevice = 1;
    if (properties[0] != pinned || properties[2] != onDevice ||
        properties[3] != 0)
      fail("cuMemPoolCreate: a pool must be pinned memory on device 0");
    *pool = &device.memory;
  });
}

static Result checkPool(const GlobalMemory *pool) {
  return withDevice(Result::InvalidValue, [&](Device &device) {
    if (pool != &device.memory)
      fail("not a memory pool");
  });
}

DRIVER_API cuMemPoolSetAttribute(GlobalMemory *pool, int /*attribute*/,
                                 void * /*value*/) {
  return checkPool(pool);
}

DRIVER_API cuMemAllocFromPoolAsync(uint64_t *address, size_t size,
                                   GlobalMemory *pool, Stream *stream) {
  Result result = checkPool(pool);
  return result == Result::Success ? cuMemAllocAsync(address, size, stream)
                                   : result;
}

static Result withBytes(uint64_t address, size_t size,
                        const std::function<void(std::byte *)> &body) {
  return withIdleDevice(Result::InvalidValue, [&](Device &device) {
    if (size != 0)
      body(device.memory.find(address, size));
  });
}

DRIVER_API cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
  return withBytes(to, size,
                   [&](std::byte *bytes) { std::memcpy(bytes, from, size); });
}

DRIVER_API cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
  return withBytes(from, size,
                   [&](std::byte *bytes) { std::memcpy(to, bytes, size); });
}

DRIVER_API cuMemsetD8Async(uint64_t to, unsigned char value, size_t size,
                           Stream *stream) {
  return enqueue(stream, Result::InvalidValue, [=](Device &device) {
    std::memset(device.memory.find(to, size), value, size);
  });
}

DRIVER_API cuMemsetD8_v2(uint64_t to, unsigned char value, size_t size) {
  return withBytes(to, size,
                   [&](std::byte *bytes) { std::memset(bytes, value, size); });
}

/// A kernel's launcher never captures this, so it refuses to be.
DRIVER_API cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size,
                                Stream * /*stream*/) {
  return cuMemcpyDtoH_v2(to, from, size);
}
