// Gives each tensor that a loop carries one buffer for all of its steps.
#ifndef ATTN_MEMORY_CARRIEDTENSORS_H
#define ATTN_MEMORY_CARRIEDTENSORS_H

#include "mlir/IR/PatternMatch.h"

namespace attn {

/// Takes a carried tensor's sizes from its first value. attn-check-shapes
/// requires each step to keep them.
void addCarriedSizePatterns(mlir::RewritePatternSet &patterns);

/// Ends each step by copying its new tensors over the old ones.
void copyCarriedTensors(mlir::Operation *root);

} // namespace attn

#endif // ATTN_MEMORY_CARRIEDTENSORS_H
