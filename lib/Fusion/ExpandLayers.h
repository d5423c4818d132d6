// Rewrites the ops around an attention as those that the matchers know.

#ifndef ATTN_FUSION_EXPANDLAYERS_H
#define ATTN_FUSION_EXPANDLAYERS_H

#include "lib/Emit/Scope.h"

namespace attn {

/// Decomposes each op that is a shorthand: attn.linear, for one, becomes a
/// matmul and an addition.
void expandLayerOps(Scope &scope);

} // namespace attn

#endif // ATTN_FUSION_EXPANDLAYERS_H
