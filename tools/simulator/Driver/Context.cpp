//===- Context.cpp - Driver calls for errors, devices and contexts --------===//

#include "Driver/Device.h"
#include "Machine/Launch.h"

#include <cstdio>

using namespace sim;

namespace {
struct ErrorText {
  const char *name, *description;
};
} // namespace

static Result describe(Result error, const char *ErrorText::*part,
                       const char **text) {
  static const std::map<Result, ErrorText> texts = {
      {Result::Success, {"CUDA_SUCCESS", "no error"}},
      {Result::InvalidValue, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
      {Result::OutOfMemory, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
      {Result::NotInitialized,
       {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
      {Result::NoDevice,
       {"CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"}},
      {Result::InvalidDevice,
       {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
      {Result::InvalidContext,
       {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
      {Result::InvalidPtx,
       {"CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"}},
      {Result::NotFound, {"CUDA_ERROR_NOT_FOUND", "named symbol not found"}},
      {Result::LaunchFailed,
       {"CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"}},
      {Result::StreamCaptureUnsupported,
       {"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        "operation not permitted when stream is capturing"}}};
  auto found = texts.find(error);
  *text = found == texts.end() ? nullptr : found->second.*part;
  return *text != nullptr ? Result::Success : Result::InvalidValue;
}

DRIVER_API cuGetErrorName(Result error, const char **text) {
  return describe(error, &ErrorText::name, text);
}

DRIVER_API cuGetErrorString(Result error, const char **text) {
  return describe(error, &ErrorText::description, text);
}

DRIVER_API cuInit(unsigned flags) {
  return flags == 0 ? initializeDevice() : Result::InvalidValue;
}

static Result withOrdinal(int ordinal,
                          const std::function<void(Device &)> &body) {
  return ordinal == 0 ? withDevice(Result::InvalidValue, body)
                      : Result::InvalidDevice;
}

DRIVER_API cuDeviceGetCount(int *count) {
  return withOrdinal(0, [&](Device &) { *count = 1; });
}

DRIVER_API cuDeviceGet(int *device, int ordinal) {
  return withOrdinal(ordinal, [&](Device &) { *device = ordinal; });
}

DRIVER_API cuDeviceGetName(char *name, int size, int ordinal) {
  return withOrdinal(ordinal, [&](Device &device) {
    std::snprintf(name, size, "Simulated sm_%u", device.chip.version);
  });
}

static uint32_t getAttribute(const Device &device, int attribute) {
  switch (attribute) {
  case 1: // MAX_THREADS_PER_BLOCK
    return maxThreadsPerBlock;
  case 8: // MAX_SHARED_MEMORY_PER_BLOCK
    return defaultSharedLimit;
  case 16: // MULTIPROCESSOR_COUNT
    return device.multiprocessors;
  case 75: // COMPUTE_CAPABILITY_MAJOR
    return device.chip.version / 10;
  case 76: // COMPUTE_CAPABILITY_MINOR
    return device.chip.version % 10;
  case 81: // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
    return device.chip.sharedLimit + sharedBase;
  case 82: // MAX_REGISTERS_PER_MULTIPROCESSOR
    return registersPerSM;
  case 97: // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return device.chip.sharedLimit;
  default:
    fail("device attribute {} is not simulated", attribute);
  }
}

DRIVER_API cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
  return withOrdinal(ordinal, [&](Device &device) {
    *value = static_cast<int>(getAttribute(device, attribute));
  });
}

DRIVER_API cuDevicePrimaryCtxRetain(Device **context, int ordinal) {
  return withOrdinal(ordinal, [&](Device &device) { *context = &device; });
}

DRIVER_API cuCtxGetCurrent(Device **context) {
  return withOrdinal(0, [&](Device &) { *context = currentContext(); });
}

DRIVER_API cuCtxSetCurrent(Device *context) {
  return withDevice(Result::InvalidContext, [&](Device &device) {
    if (context != nullptr && context != &device)
      fail("cuCtxSetCurrent: not a context");
    currentContext() = context;
  });
}

DRIVER_API cuCtxGetDevice(int *ordinal) {
  return withContext(Result::InvalidValue, [&](Device &) { *ordinal = 0; });
}

DRIVER_API cuCtxGetId(Device *context, unsigned long long *id) {
  auto with = context != nullptr ? withDevice : withContext;
  return with(Result::InvalidValue, [&](Device &) { *id = 1; });
}
