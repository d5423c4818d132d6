// The part of attn-fuse for two products with no softmax between them.

#ifndef ATTN_FUSION_RETENTION_FUSERETENTION_H
#define ATTN_FUSION_RETENTION_FUSERETENTION_H

#include "lib/Emit/Scope.h"
#include "lib/Target/Target.h"

namespace attn {

/// Why the scores of a product are still in the graph, by the place of that
/// product.
using FusionReasons = llvm::DenseMap<mlir::Location, std::string>;

/// Replaces each (Q Kᵀ ⊙ D) V by one kernel: an attn.retention if D is a causal
/// exponential decay, and else an attn.attention that is `unnormalized`.
/// Returns the first product of each, whether it fused or not.
llvm::SmallVector<MatmulOp> fuseRetentions(const Scope &scope,
                                           const Target &target,
                                           FusionReasons &reasons);

} // namespace attn

#endif // ATTN_FUSION_RETENTION_FUSERETENTION_H
