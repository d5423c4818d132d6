// Facts about a tensor descriptor whose type has been checked.
#ifndef ATTN_RUNTIME_DESCRIPTORS_H
#define ATTN_RUNTIME_DESCRIPTORS_H

#include "attn/Runtime.h"

namespace attn::runtime {

int64_t getElementBytes(const attn_tensor &tensor);
bool isEmpty(const attn_tensor &tensor);

} // namespace attn::runtime

#endif // ATTN_RUNTIME_DESCRIPTORS_H
