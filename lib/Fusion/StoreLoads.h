// The way back from a load region to a tensor, for passes that want one.

#ifndef ATTN_FUSION_STORELOADS_H
#define ATTN_FUSION_STORELOADS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Computes an operand by a linalg.generic before `op`, which is on tensors.
void storeLoad(LoadRegions op, unsigned operand);

/// The same for every load region of such an op within `root`.
void storeLoads(mlir::Operation *root);

} // namespace attn

#endif // ATTN_FUSION_STORELOADS_H
