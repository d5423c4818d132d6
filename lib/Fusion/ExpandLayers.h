// Rewrites the ops around an attention as those that the matchers know.

#ifndef ATTN_FUSION_EXPANDLAYERS_H
#define ATTN_FUSION_EXPANDLAYERS_H

#include "lib/Emit/Scope.h"

namespace attn {

/// attn.linear becomes a matmul and an addition, heads become reshapes and
/// transposes, and attn.rope becomes a table and an attn.rotate.
void expandLayerOps(Scope &scope);

} // namespace attn

#endif // ATTN_FUSION_EXPANDLAYERS_H
