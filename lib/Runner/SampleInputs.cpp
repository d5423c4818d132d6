// Inputs for a call whose time matters and whose results do not.
#include "lib/Runner/Inputs.h"

#include <random>

using namespace llvm;

namespace attn {

/// Draws from a short table, since converting every element would be slow.
/// Quantised bytes are such that any float among them is an ordinary one.
static void fillRandomly(HostTensor &tensor) {
  std::mt19937 random(tensor.numElements());
  std::normal_distribution<double> normal;
  std::array<uint64_t, 1024> table{};
  for (uint64_t &bits : table)
    bits = tensor.type().epsilon == 0
               ? 0x20 + random() % 0x20
               : tensor.type().encode(normal(random)).value_or(0);
  size_t bytes = tensor.type().bytes;
  for (size_t at = 0; at < tensor.bytes().size(); at += bytes)
    std::memcpy(&tensor.bytes()[at], &table[random() % table.size()], bytes);
}

Expected<HostTensor> makeSample(const TensorSpec &spec,
                                const Survey::Input &input) {
  const ElementType &type = ElementType::of(spec.dtype);
  bool isInteger = type.epsilon == 0 && type.dtype != ATTN_BOOL;
  if (isInteger && !input.number && !spec.isQuantized)
    return runError("the time of a call may depend on the integer input '{0}'; "
                    "give it with -i {0}={1}",
                    spec.name, spec.shape.empty() ? "VALUE" : "FILE");
  Expected<HostTensor> tensor = HostTensor::allocate(type, input.sizes);
  if (!tensor)
    return tensor;
  MutableArrayRef<char> bytes = tensor->bytes();
  if (input.number)
    std::memcpy(bytes.data(), &*input.number, type.bytes);
  else if (type.dtype == ATTN_BOOL)
    llvm::fill(bytes, 1);
  else
    fillRandomly(*tensor);
  return tensor;
}

} // namespace attn
