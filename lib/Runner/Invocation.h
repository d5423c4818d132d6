// A kernel with its tensors in place.
#ifndef ATTN_RUNNER_INVOCATION_H
#define ATTN_RUNNER_INVOCATION_H

#include "lib/Driver/Compiler.h"
#include "lib/Runner/Device.h"

namespace attn {

class Invocation {
public:
  /// Checks the inputs and allocates the results. The arguments must outlive
  /// the invocation.
  static llvm::Expected<Invocation> prepare(const Kernel &kernel,
                                            Device &device,
                                            llvm::ArrayRef<HostTensor> inputs,
                                            int threads);

  /// Makes one whole call.
  llvm::Expected<Milliseconds> run() { return run(*kernel); }
  /// The same with another compile of the same function.
  llvm::Expected<Milliseconds> run(const Kernel &variant);

  /// The results of the last call, in C order.
  llvm::Expected<std::vector<HostTensor>> takeResults() &&;

private:
  Invocation(const Kernel &kernel, Device &device)
      : kernel(&kernel), device(&device) {}

  const Kernel *kernel;
  Device *device;
  attn_context context = {};
  std::vector<attn_tensor> inputs, outputs;
  std::vector<HostTensor> results;
};

} // namespace attn

#endif // ATTN_RUNNER_INVOCATION_H
