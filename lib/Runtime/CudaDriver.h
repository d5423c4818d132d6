// The part of the CUDA driver's API that launchers use. It is declared here so
// that building attnc needs no CUDA Toolkit.
#ifndef ATTN_RUNTIME_CUDADRIVER_H
#define ATTN_RUNTIME_CUDADRIVER_H

#include <stddef.h>
#include <stdint.h>

namespace attn::runtime::cuda {

using Result = int;
using Handle = void *;

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;

constexpr int kMultiprocessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kPoolReleaseThreshold = 4;

constexpr int kMapOfUint8 = 0, kMapOfUint16 = 1;
constexpr int kMapSwizzle128 = 3;
constexpr int kMapPromoteTo128 = 2;
constexpr int kMapMaxRank = 5;

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

struct PoolProperties {
  int allocationType = 1; // pinned
  int handleTypes = 0;
  int locationType = 1; // device
  int device = 0;
  uint64_t reserved[9] = {};
};

// NOLINTBEGIN(readability-identifier-naming, bugprone-macro-parentheses)
#define ATTN_CUDA_FUNCTIONS(F)                                                 \
  F(cuInit, unsigned)                                                          \
  F(cuGetErrorString, Result, const char **)                                   \
  F(cuDeviceGetAttribute, int *, int, int)                                     \
  F(cuDevicePrimaryCtxRetain, Handle *, int)                                   \
  F(cuCtxGetCurrent, Handle *)                                                 \
  F(cuCtxSetCurrent, Handle)                                                   \
  F(cuCtxGetDevice, int *)                                                     \
  F(cuCtxGetId, Handle, unsigned long long *)                                  \
  F(cuModuleLoadData, Handle *, const void *)                                  \
  F(cuModuleGetFunction, Handle *, Handle, const char *)                       \
  F(cuFuncSetAttribute, Handle, int, int)                                      \
  F(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    unsigned, unsigned, Handle, void **, void **)                              \
  F(cuStreamSynchronize, Handle)                                               \
  F(cuStreamIsCapturing, Handle, int *)                                        \
  F(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, Handle)                \
  F(cuMemsetD8Async, void *, unsigned char, size_t, Handle)                    \
  F(cuMemAlloc_v2, void **, size_t)                                            \
  F(cuMemcpyHtoD_v2, void *, const void *, size_t)                             \
  F(cuMemPoolCreate, Handle *, const PoolProperties *)                         \
  F(cuMemPoolSetAttribute, Handle, int, void *)                                \
  F(cuMemAllocFromPoolAsync, void **, size_t, Handle, Handle)                  \
  F(cuMemFreeAsync, void *, Handle)                                            \
  F(cuTensorMapEncodeTiled, TensorMap *, int, uint32_t, void *,                \
    const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,    \
    int, int, int, int)

struct Driver {
#define ATTN_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
  ATTN_CUDA_FUNCTIONS(ATTN_DECLARE)
#undef ATTN_DECLARE
};
// NOLINTEND(readability-identifier-naming, bugprone-macro-parentheses)

} // namespace attn::runtime::cuda

#endif // ATTN_RUNTIME_CUDADRIVER_H
