// Finds the masks of an attention without a softmax.

#ifndef ATTN_FUSION_PEELZEROS_H
#define ATTN_FUSION_PEELZEROS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Moves to the mask the conditions under which a key adds nothing: its weight
/// is 0, and it leaves the row's reduction as it is.
void peelZeros(AttentionOp op);

} // namespace attn

#endif // ATTN_FUSION_PEELZEROS_H
