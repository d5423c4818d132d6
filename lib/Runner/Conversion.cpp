#include "lib/Runner/Conversion.h"

#include "llvm/ADT/Sequence.h"

using namespace llvm;

namespace attn {

/// The bits of `number` as a `type`, if that has the range for it. A double
/// holds every integer of a type that an i64 would be narrowed to.
static std::optional<uint64_t> encode(double number, const ElementType &type) {
  if (type.epsilon == 0) {
    double values = std::ldexp(1, static_cast<int>(8 * type.bytes));
    double lowest = type.numpy.starts_with("uint") ? 0 : -values / 2;
    if (number < lowest || number >= lowest + values)
      return std::nullopt;
    return static_cast<int64_t>(number);
  }
  APFloat rounded(number);
  bool isInexact = false;
  if (rounded.convert(type.semantics(), APFloat::rmNearestTiesToEven,
                      &isInexact) &
      APFloat::opOverflow)
    return std::nullopt;
  return rounded.bitcastToAPInt().getZExtValue();
}

Expected<HostTensor> convertFor(const TensorSpec &input, HostTensor tensor) {
  const ElementType &from = tensor.type(), &to = ElementType::of(input.dtype);
  if (from.dtype == to.dtype)
    return tensor;
  if ((from.epsilon == 0) != (to.epsilon == 0) || from.dtype == ATTN_BOOL ||
      to.dtype == ATTN_BOOL)
    return runError("holds {}, but input '{}' is {}; save array.astype(np.{})",
                    from.numpy, input.name, input.type,
                    to.dtype == ATTN_BF16 ? "float32" : to.numpy);

  Expected<HostTensor> result =
      HostTensor::allocate(to, tensor.sizes(), tensor.order());
  if (!result)
    return result;
  for (size_t position : seq(tensor.numElements())) {
    std::optional<uint64_t> bits = encode(tensor[position], to);
    if (!bits)
      return runError("holds {}, which is out of range for input '{}', of {}",
                      tensor[position], input.name, input.type);
    std::memcpy(&result->bytes()[position * to.bytes], &*bits, to.bytes);
  }
  return result;
}

} // namespace attn
