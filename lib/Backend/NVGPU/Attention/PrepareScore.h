// Makes a score region cheap: it runs for every score, beside tensor cores that
// leave time for only a few instructions each.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_PREPARESCORE_H
#define ATTN_BACKEND_NVGPU_ATTENTION_PREPARESCORE_H

#include "dialect/AttnDialect.h"

namespace attn::nvgpu {

/// Afterwards the region takes the bare products of Q and K, and `scale` is a
/// positive factor on its result, which softmax folds into its exponent.
/// Without a softmax it is 1.
void prepareScore(PartialOp op);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_PREPARESCORE_H
