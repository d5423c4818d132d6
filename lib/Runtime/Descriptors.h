// Facts about a tensor descriptor whose type has been checked.
#ifndef ATTN_RUNTIME_DESCRIPTORS_H
#define ATTN_RUNTIME_DESCRIPTORS_H

#include "attn/Runtime.h"

namespace attn::runtime {

/// Added to the dtype that a kernel expects, if both types of bytes will do.
constexpr int32_t kEitherSign = 0x100;

int64_t getElementBytes(const attn_tensor &tensor);
bool isEmpty(const attn_tensor &tensor);

} // namespace attn::runtime

#endif // ATTN_RUNTIME_DESCRIPTORS_H
