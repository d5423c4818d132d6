// The interface that attn-differentiate asks for an op's rule.

#ifndef ATTN_DIALECT_DIFFERENTIABLE_H
#define ATTN_DIALECT_DIFFERENTIABLE_H

#include "mlir/IR/OpDefinition.h"

namespace attn {
/// In lib/Gradient.
class Adjoints;
} // namespace attn

#include "dialect/Differentiable.h.inc"

#endif // ATTN_DIALECT_DIFFERENTIABLE_H
