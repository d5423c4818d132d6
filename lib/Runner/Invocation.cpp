#include "lib/Runner/Invocation.h"

#include "llvm/ADT/STLExtras.h"

using namespace llvm;

namespace attn {

static Error toError(const attn_status &status) {
  return status.code == ATTN_OK ? Error::success()
                                : createStringError(Twine(status.message));
}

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

  std::vector<attn_tensor> shapes(kernel.signature().outputs.size());
  if (Error error = toError(kernel.callShapes(invocation.inputs, shapes)))
    return error;
  for (const attn_tensor &shape : shapes) {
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
  Expected<Milliseconds> time = device->time(
      [&] { return toError(variant.call(&context, inputs, outputs)); });
  if (!time)
    return time;
  if (Error error = toError(variant.callStatus(&context)))
    return error;
  return time;
}

Expected<std::vector<HostTensor>> Invocation::takeResults() && {
  for (auto [placed, result] : zip_equal(outputs, results))
    if (Error error = device->fetch(placed, result))
      return error;
  return std::move(results);
}

} // namespace attn
