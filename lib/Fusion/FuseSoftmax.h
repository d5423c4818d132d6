// Replaces a product whose weights are linear in softmaxes, by kernels that
// normalise as they go.

#ifndef ATTN_FUSION_FUSESOFTMAX_H
#define ATTN_FUSION_FUSESOFTMAX_H

#include "lib/Fusion/CreateAttention.h"
#include "lib/Fusion/SplitWeights.h"

namespace attn {

/// softmax(S) V, and the log-sum-exp of S. The error is a Reason.
llvm::Error fuseSoftmax(AttentionFactory &factory, MatmulOp product,
                        SoftmaxOp softmax);

/// (G₁ ⊙ softmax(S₁) + G₂ ⊙ softmax(S₂) + …) V. If one of them does not fuse,
/// this reports why, and returns false.
bool fuseMixture(AttentionFactory &factory, MatmulOp product,
                 SplitWeights &weights);

} // namespace attn

#endif // ATTN_FUSION_FUSESOFTMAX_H
