// Launches and device memory, through a driver that is loaded on first use.
#include "Call.h"
#include "CudaDriver.h"
#include "CudaStatus.h"
#include "System.h"

using namespace attn::runtime;
using namespace attn::runtime::cuda;

// The compiler defines these in each module: its kernels, and "sm_80" or such.
extern "C" const char attn_rt_ptx[];  // NOLINT(readability-identifier-naming)
extern "C" const char attn_rt_chip[]; // NOLINT(readability-identifier-naming)

namespace {

struct Kernel {
  const char *name;
  Handle function;
  Kernel *next;
};

struct Constant {
  const void *host;
  void *copy;
  Constant *next;
};

/// What this library has set up in one CUDA context.
struct Device {
  unsigned long long contextId;
  int multiprocessors;
  Handle module, pool;
  Kernel *kernels;
  Constant *constants;
  Device *next;
};

/// Guards the three variables below it.
Mutex mutex;
bool driverIsLoaded;
Driver driver;
Device *devices;

struct Lock {
  Lock() { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

bool succeeded(Call &call, Result result, const char *function) {
  if (result == kSuccess)
    return true;
  const char *reason = nullptr;
  driver.cuGetErrorString(result, &reason);
  fail(call, result == kOutOfMemory ? ATTN_OUT_OF_MEMORY : ATTN_DEVICE_ERROR,
       "%s failed: %s (CUDA error %d)", function, reason ? reason : "unknown",
       result);
  return false;
}

#define CUDA(function, ...)                                                    \
  succeeded(call, driver.function(__VA_ARGS__), #function)

template <typename T>
T *prepend(Call &call, T *&list, T node) {
  auto *memory = static_cast<T *>(aligned_alloc(alignof(T), sizeof(T)));
  if (!memory) {
    fail(call, ATTN_OUT_OF_MEMORY, "out of host memory");
    return nullptr;
  }
  node.next = list;
  *memory = node;
  return list = memory;
}

[[gnu::cold]] bool loadDriver(Call &call) {
  void *library = dlopen("libcuda.so.1", kResolveNow);
  if (!library) {
    fail(call, ATTN_UNSUPPORTED_DEVICE,
         "this kernel is for %s, but there is no NVIDIA driver: %s",
         attn_rt_chip, dlerror());
    return false;
  }
  auto find = [&]<typename F>(F &function, const char *name) {
    function = reinterpret_cast<F>(dlsym(library, name));
    if (!function)
      fail(call, ATTN_UNSUPPORTED_DEVICE,
           "the NVIDIA driver lacks %s; CUDA 12 or later is needed", name);
  };
#define ATTN_FIND(name, ...) find(driver.name, #name);
  ATTN_CUDA_FUNCTIONS(ATTN_FIND)
#undef ATTN_FIND
  if (call.failed())
    return false;
  driverIsLoaded = CUDA(cuInit, 0);
  if (!driverIsLoaded)
    call.status->code = ATTN_UNSUPPORTED_DEVICE;
  return driverIsLoaded;
}

/// PTX runs on its own chip and later ones, but that for "sm_90a" only there.
bool canRunKernels(int capability) {
  int needed = 0;
  const char *at = attn_rt_chip + sizeof("sm_") - 1;
  for (; *at >= '0' && *at <= '9'; ++at)
    needed = 10 * needed + (*at - '0');
  return *at == 'a' ? capability == needed : capability >= needed;
}

[[gnu::cold]] Device *setUpDevice(Call &call, unsigned long long contextId) {
  Device device{.contextId = contextId};
  PoolProperties pool;
  int major = 0, minor = 0;
  if (!CUDA(cuCtxGetDevice, &pool.device) ||
      !CUDA(cuDeviceGetAttribute, &major, kCapabilityMajor, pool.device) ||
      !CUDA(cuDeviceGetAttribute, &minor, kCapabilityMinor, pool.device) ||
      !CUDA(cuDeviceGetAttribute, &device.multiprocessors, kMultiprocessorCount,
            pool.device))
    return nullptr;
  if (!canRunKernels(10 * major + minor)) {
    fail(call, ATTN_UNSUPPORTED_DEVICE,
         "this kernel is for %s, but the GPU is an sm_%d%d%s", attn_rt_chip,
         major, minor, major < 8 ? "; attnc needs sm_80 or later" : "");
    return nullptr;
  }
  // The default pool gives its memory back at every synchronisation, which
  // costs more than a decode step. Ours keeps this much.
  uint64_t keptBytes = uint64_t{256} << 20;
  if (!CUDA(cuModuleLoadData, &device.module, attn_rt_ptx) ||
      !CUDA(cuMemPoolCreate, &device.pool, &pool) ||
      !CUDA(cuMemPoolSetAttribute, device.pool, kPoolReleaseThreshold,
            &keptBytes))
    return nullptr;
  return prepend(call, devices, device);
}

/// The device of the thread's context; null if the call has failed. A thread
/// without a context gets the first device's, as with the CUDA runtime.
[[gnu::noinline]] Device *currentDevice(Call &call) {
  Lock lock;
  Handle context = nullptr;
  unsigned long long id = 0;
  if (call.failed() || (!driverIsLoaded && !loadDriver(call)) ||
      !CUDA(cuCtxGetCurrent, &context))
    return nullptr;
  if (!context && (!CUDA(cuDevicePrimaryCtxRetain, &context, 0) ||
                   !CUDA(cuCtxSetCurrent, context)))
    return nullptr;
  if (!CUDA(cuCtxGetId, context, &id))
    return nullptr;
  for (Device *device = devices; device; device = device->next)
    if (device->contextId == id)
      return device;
  return setUpDevice(call, id);
}

Kernel *findKernel(Call &call, Device &device, const char *name,
                   int sharedBytes) {
  Lock lock;
  for (Kernel *kernel = device.kernels; kernel; kernel = kernel->next)
    if (kernel->name == name)
      return kernel;
  Kernel kernel{.name = name};
  if (!CUDA(cuModuleGetFunction, &kernel.function, device.module, name) ||
      !CUDA(cuFuncSetAttribute, kernel.function, kMaxDynamicSharedBytes,
            sharedBytes))
    return nullptr;
  return prepend(call, device.kernels, kernel);
}

} // namespace

extern "C" [[gnu::noinline]] void
attn_rt_launch(Call &call, const char *name, int64_t blocks, int64_t threads,
               int32_t sharedBytes, void **parameters) {
  if (blocks > 1 << 30)
    fail(call, ATTN_INVALID_ARGUMENT, "%s needs more than 2^30 blocks", name);
  Device *device = blocks > 0 ? currentDevice(call) : nullptr;
  Kernel *kernel =
      device ? findKernel(call, *device, name, sharedBytes) : nullptr;
  if (kernel)
    CUDA(cuLaunchKernel, kernel->function, blocks, 1, 1, threads, 1, 1,
         sharedBytes, call.context.stream, parameters, nullptr);
}

extern "C" int64_t attn_rt_multiprocessors(Call &call) {
  Device *device = currentDevice(call);
  return device ? device->multiprocessors : 1;
}

extern "C" [[gnu::noinline]] void *attn_rt_device_allocate(Call &call,
                                                           uint64_t bytes) {
  Device *device = bytes > 0 ? currentDevice(call) : nullptr;
  if (!device)
    return nullptr;
  const attn_context &context = call.context;
  if (context.allocate) {
    void *memory = context.allocate(context.user, bytes, kAlignment);
    if (!memory)
      fail(call, ATTN_OUT_OF_MEMORY, "cannot allocate %llu bytes on the device",
           static_cast<unsigned long long>(bytes));
    return memory;
  }
  void *memory = nullptr;
  return CUDA(cuMemAllocFromPoolAsync, &memory, bytes, device->pool,
              context.stream)
             ? memory
             : nullptr;
}

extern "C" [[gnu::noinline]] void *attn_rt_device_zeros(Call &call,
                                                        uint64_t bytes) {
  void *memory = attn_rt_device_allocate(call, bytes);
  if (memory)
    CUDA(cuMemsetD8Async, memory, 0, bytes, call.context.stream);
  return memory;
}

extern "C" [[gnu::noinline]] void attn_rt_device_release(Call &call,
                                                         void *memory) {
  if (!memory)
    return;
  if (call.context.release)
    call.context.release(call.context.user, memory);
  else
    CUDA(cuMemFreeAsync, memory, call.context.stream);
}

/// The device's copy of one of the graph's constants, made by the first call.
extern "C" [[gnu::noinline]] void *
attn_rt_device_constant(Call &call, const void *host, uint64_t bytes) {
  Device *device = bytes > 0 ? currentDevice(call) : nullptr;
  if (!device)
    return nullptr;
  Lock lock;
  for (Constant *known = device->constants; known; known = known->next)
    if (known->host == host)
      return known->copy;
  // The copy may return before its last bytes arrive, and other streams do not
  // wait for it.
  Constant constant{.host = host};
  bool isReady = CUDA(cuMemAlloc_v2, &constant.copy, bytes) &&
                 CUDA(cuMemcpyHtoD_v2, constant.copy, host, bytes) &&
                 CUDA(cuStreamSynchronize, nullptr) &&
                 prepend(call, device->constants, constant);
  return isReady ? constant.copy : nullptr;
}

/// Describes matrices of elements of 1 or 2 bytes to TMA, which will copy them
/// in swizzled panels of `tileRows` rows from each of `tileMatrices` matrices.
extern "C" [[gnu::noinline]] void
attn_rt_tensor_map(Call &call, void *result, uintptr_t address, int32_t rank,
                   const int64_t *sizes, const int64_t *strides,
                   uint32_t elementBytes, uint32_t tileRows,
                   uint32_t tileMatrices) {
  // TMA counts dimensions from the innermost.
  uint64_t extents[kMapMaxRank], strideBytes[kMapMaxRank];
  for (int i = 0; i < rank; ++i) {
    extents[i] = sizes[rank - 1 - i];
    strideBytes[i] =
        extents[i] == 1 ? 16 : elementBytes * strides[rank - 1 - i];
    // The driver refuses an empty tensor, and no kernel will read one.
    if (extents[i] == 0)
      return;
  }
  uint32_t box[kMapMaxRank] = {128 / elementBytes, tileRows, tileMatrices, 1,
                               1};
  uint32_t steps[kMapMaxRank] = {1, 1, 1, 1, 1};
  TensorMap map;
  if (currentDevice(call) &&
      CUDA(cuTensorMapEncodeTiled, &map,
           elementBytes == 1 ? kMapOfUint8 : kMapOfUint16, rank,
           reinterpret_cast<void *>(address), // NOLINT(performance-*)
           extents, strideBytes + 1, box, steps, /*interleave=*/0,
           kMapSwizzle128, kMapPromoteTo128, /*fill with zeros*/ 0))
    __builtin_memcpy(result, &map, sizeof(map));
}

bool attn::runtime::isCapturing(Call &call) {
  int state = 0;
  return CUDA(cuStreamIsCapturing, call.context.stream, &state) && state != 0;
}

bool attn::runtime::takeFailure(Call &call, DeviceFailure *word,
                                DeviceFailure &found) {
  Handle stream = call.context.stream;
  return CUDA(cuMemcpyDtoHAsync_v2, &found, word, sizeof(found), stream) &&
         CUDA(cuStreamSynchronize, stream) &&
         (found.count == 0 ||
          CUDA(cuMemsetD8Async, word, 0, sizeof(found), stream));
}
