#include "lib/Runner/Device.h"

#include "llvm/Support/DynamicLibrary.h"

using namespace llvm;

namespace attn {
namespace {

/// The driver's handles and device addresses all pass as pointers.
class CudaDevice final : public Device {
public:
  explicit CudaDevice(sys::DynamicLibrary driver) : driver(driver) {}

  ~CudaDevice() override {
    for (void *block : blocks)
      consumeError(call("cuMemFree_v2", block));
    for (void *event : {begin, end})
      if (event)
        consumeError(call("cuEventDestroy_v2", event));
  }

  Error initialize() {
    int device = 0;
    void *context = nullptr;
    if (Error error = call("cuInit", 0))
      return error;
    if (Error error = call("cuDeviceGet", &device, 0))
      return error;
    if (Error error = call("cuDevicePrimaryCtxRetain", &context, device))
      return error;
    if (Error error = call("cuCtxSetCurrent", context))
      return error;
    if (Error error = call("cuEventCreate", &begin, 0))
      return error;
    return call("cuEventCreate", &end, 0);
  }

  Expected<attn_tensor> place(const HostTensor &tensor) override {
    StringRef bytes = tensor.bytes();
    attn_tensor placed = tensor.descriptor();
    if (Error error = call("cuMemAlloc_v2", &placed.data,
                           std::max<size_t>(bytes.size(), 1)))
      return error;
    blocks.push_back(placed.data);
    if (Error error =
            call("cuMemcpyHtoD_v2", placed.data, bytes.data(), bytes.size()))
      return error;
    return placed;
  }

  Error fetch(const attn_tensor &placed, HostTensor &tensor) override {
    MutableArrayRef<char> bytes = tensor.bytes();
    return call("cuMemcpyDtoH_v2", bytes.data(), placed.data, bytes.size());
  }

  Expected<Milliseconds> time(function_ref<Error()> work) override {
    void *stream = nullptr;
    float elapsed = 0;
    if (Error error = call("cuEventRecord", begin, stream))
      return error;
    if (Error error = work())
      return error;
    if (Error error = call("cuEventRecord", end, stream))
      return error;
    if (Error error = call("cuEventSynchronize", end))
      return error;
    if (Error error = call("cuEventElapsedTime", &elapsed, begin, end))
      return error;
    return Milliseconds(elapsed);
  }

private:
  template <typename... Args>
  auto lookup(const char *name) {
    return reinterpret_cast<int (*)(Args...)>(driver.getAddressOfSymbol(name));
  }

  template <typename... Args>
  Error call(const char *name, Args... args) {
    auto function = lookup<Args...>(name);
    if (!function)
      return runError("the NVIDIA driver lacks {}; update it", name);
    int status = function(args...);
    if (status == 0)
      return Error::success();
    const char *text = nullptr;
    if (auto describe = lookup<int, const char **>("cuGetErrorString"))
      describe(status, &text);
    return runError("the NVIDIA driver's {} failed: {} (code {})", name,
                    text ? text : "unknown error", status);
  }

  sys::DynamicLibrary driver;
  std::vector<void *> blocks;
  void *begin = nullptr;
  void *end = nullptr;
};

} // namespace

Expected<Milliseconds> Device::time(function_ref<Error()> work) {
  auto begin = std::chrono::steady_clock::now();
  if (Error error = work())
    return error;
  return Milliseconds(std::chrono::steady_clock::now() - begin);
}

Expected<std::unique_ptr<Device>> Device::open(StringRef target) {
  if (target == "cpu")
    return std::make_unique<Device>();
  std::string reason;
  auto driver = sys::DynamicLibrary::getLibrary("libcuda.so.1", &reason);
  if (!driver.isValid())
    return runError("no NVIDIA driver ({}); use --target=cpu, or run under "
                    "'tools/dev simulate'",
                    reason);
  auto device = std::make_unique<CudaDevice>(driver);
  if (Error error = device->initialize())
    return error;
  return device;
}

} // namespace attn
