// The ops of training.

#ifndef ATTN_DIALECT_GRADIENTOPS_H
#define ATTN_DIALECT_GRADIENTOPS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// After its products, a `derivative` region takes ds, p and dw.
constexpr unsigned kDerivativeFloats = 3;

} // namespace attn

#define GET_OP_CLASSES
#include "dialect/GradientOps.h.inc"

#endif // ATTN_DIALECT_GRADIENTOPS_H
