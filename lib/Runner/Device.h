// Where a kernel's tensors live while it runs.
#ifndef ATTN_RUNNER_DEVICE_H
#define ATTN_RUNNER_DEVICE_H

#include "lib/Runner/HostTensor.h"

#include "llvm/ADT/STLFunctionalExtras.h"

#include <chrono>

namespace attn {

using Milliseconds = std::chrono::duration<double, std::milli>;

class Device {
public:
  /// This process, in which tensors stay where they are.
  static std::unique_ptr<Device> host();
  /// The first device of the CUDA driver, which is loaded now.
  static llvm::Expected<std::unique_ptr<Device>> cuda();

  virtual ~Device() = default;

  /// Describes `tensor` in memory that kernels can use for as long as both the
  /// tensor and the device live.
  virtual llvm::Expected<attn_tensor> place(const HostTensor &tensor) = 0;
  /// Brings back what a kernel wrote to the result of `place`.
  virtual llvm::Error fetch(const attn_tensor &placed, HostTensor &tensor) = 0;
  /// Runs `work` to its end, on the device too.
  virtual llvm::Expected<Milliseconds>
  time(llvm::function_ref<llvm::Error()> work) = 0;
};

} // namespace attn

#endif // ATTN_RUNNER_DEVICE_H
