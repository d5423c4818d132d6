// Makes an attn.product of each attn.matmul that no attention has taken.

#ifndef ATTN_FUSION_FUSEPRODUCTS_H
#define ATTN_FUSION_FUSEPRODUCTS_H

#include "lib/Emit/Scope.h"
#include "lib/Target/Target.h"

namespace attn {

/// The pointwise ops and the rotation that follow a matmul go with it, and
/// products of one input become one.
void fuseProducts(Scope &scope, const Target &target);

} // namespace attn

#endif // ATTN_FUSION_FUSEPRODUCTS_H
