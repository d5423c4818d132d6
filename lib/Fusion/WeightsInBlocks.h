// Reductions of an attention's weights, such as their mean over the heads.

#ifndef ATTN_FUSION_WEIGHTSINBLOCKS_H
#define ATTN_FUSION_WEIGHTSINBLOCKS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Puts each linalg op that reduces the weights of `softmax` in a loop over
/// blocks of queries, which computes each block's weights anew. Returns the
/// softmaxes of the blocks. The scores must be ones that have fused.
llvm::SmallVector<SoftmaxOp> reduceWeightsInBlocks(SoftmaxOp softmax);

} // namespace attn

#endif // ATTN_FUSION_WEIGHTSINBLOCKS_H
