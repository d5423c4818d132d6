// Where a kernel's tensors live while it runs.
#ifndef ATTN_RUNNER_DEVICE_H
#define ATTN_RUNNER_DEVICE_H

#include "lib/Runner/HostTensor.h"

#include "llvm/ADT/STLFunctionalExtras.h"

#include <chrono>

namespace attn {

using Milliseconds = std::chrono::duration<double, std::milli>;

/// By itself it is this process, in which tensors stay where they are.
class Device {
public:
  /// For a GPU, the first device of the CUDA driver, which is loaded now.
  static llvm::Expected<std::unique_ptr<Device>> open(llvm::StringRef target);

  virtual ~Device() = default;

  /// Describes `tensor` in memory that kernels can use for as long as both the
  /// tensor and the device live.
  virtual llvm::Expected<attn_tensor> place(const HostTensor &tensor) {
    return tensor.descriptor();
  }
  /// Brings back what a kernel wrote to the result of `place`.
  virtual llvm::Error fetch(const attn_tensor & /*placed*/,
                            HostTensor & /*tensor*/) {
    return llvm::Error::success();
  }
  /// Runs `work` to its end, on the device too.
  virtual llvm::Expected<Milliseconds>
  time(llvm::function_ref<llvm::Error()> work);
};

} // namespace attn

#endif // ATTN_RUNNER_DEVICE_H
