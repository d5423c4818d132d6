#include "lib/Runner/Accuracy.h"

#include <cmath>

namespace attn {

double maxError(const HostTensor &result, const HostTensor &reference) {
  double largest = 0;
  for (size_t i = 0, end = reference.numElements(); i < end; ++i) {
    double got = result[i], wanted = reference[i];
    if (got == wanted || (std::isnan(got) && std::isnan(wanted)))
      continue;
    double error = std::abs(got - wanted);
    largest = std::max(largest, std::isnan(error) ? HUGE_VAL : error);
  }
  return largest;
}

double roundingFloor(const HostTensor &reference) {
  double epsilon = reference.type().epsilon;
  if (epsilon == 0)
    return 0;
  double largest = 0;
  for (size_t i = 0, end = reference.numElements(); i < end; ++i)
    if (double value = reference[i]; std::isfinite(value))
      largest = std::max(largest, std::abs(value));
  return (epsilon + 16 * ElementType::of(ATTN_F32).epsilon) * largest;
}

double allowedError(const HostTensor &unfused, const HostTensor &reference) {
  double unfusedError = maxError(unfused, reference);
  // An overflow in the unfused graph excuses nothing.
  return (std::isfinite(unfusedError) ? 2 * unfusedError : 0) +
         roundingFloor(reference);
}

} // namespace attn
