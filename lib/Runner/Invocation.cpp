#include "lib/Runner/Invocation.h"

#include "llvm/ADT/STLExtras.h"

using namespace llvm;

namespace attn {

Expected<Invocation> Invocation::prepare(const Kernel &kernel, Device &device,
                                         ArrayRef<HostTensor> inputs,
                                         int threads) {
  Invocation invocation(kernel, device);
  invocation.context.threads = threads;
  for (auto [spec, tensor] : zip_equal(kernel.signature().inputs, inputs)) {
    Expected<attn_tensor> placed =
        spec.isScalar ? tensor.descriptor() : device.place(tensor);
    if (!placed)
      return placed.takeError();
    invocation.inputs.push_back(*placed);
  }

  auto shapes = kernel.inferOutputs(invocation.inputs);
  if (!shapes)
    return shapes.takeError();
  for (const attn_tensor &shape : *shapes) {
    Expected<HostTensor> result = HostTensor::allocate(
        ElementType::of(shape.dtype), ArrayRef(shape.sizes, shape.rank));
    if (!result)
      return result.takeError();
    Expected<attn_tensor> placed = device.place(*result);
    if (!placed)
      return placed.takeError();
    invocation.outputs.push_back(*placed);
    invocation.results.push_back(std::move(*result));
  }
  return invocation;
}

Expected<Milliseconds> Invocation::run(const Kernel &variant) {
  Expected<Milliseconds> time =
      device->time([&] { return variant.run(&context, inputs, outputs); });
  if (!time)
    return time;
  if (attn_status status = variant.callStatus(&context); status.code != ATTN_OK)
    return createStringError(Twine(status.message));
  return time;
}

Expected<std::vector<HostTensor>> Invocation::takeResults() && {
  for (auto [placed, result] : zip_equal(outputs, results))
    if (Error error = device->fetch(placed, result))
      return error;
  return std::move(results);
}

} // namespace attn
