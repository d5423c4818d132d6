// The ops of training.

#ifndef ATTN_DIALECT_GRADIENTOPS_H
#define ATTN_DIALECT_GRADIENTOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/GradientOps.h.inc"

#endif // ATTN_DIALECT_GRADIENTOPS_H
