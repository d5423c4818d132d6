// What a GPU's kernel leaves for the host when a check of data fails.
#ifndef ATTN_RUNTIME_DEVICEFAILURE_H
#define ATTN_RUNTIME_DEVICEFAILURE_H

#include <stdint.h>

namespace attn::runtime {

constexpr int kMaxFailureValues = 4;

/// Every field is 64 bits wide, and kernels write them in this order.
struct DeviceFailure {
  /// The threads that have failed. The first fills in the rest.
  uint64_t count;
  /// For printf, in host memory.
  const char *format;
  /// Whether the format takes one double, and not integers.
  int64_t isReal;
  int64_t values[kMaxFailureValues];
};

} // namespace attn::runtime

#endif // ATTN_RUNTIME_DEVICEFAILURE_H
