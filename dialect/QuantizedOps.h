// Quantising and dequantising, as shorthands for arithmetic.

#ifndef ATTN_DIALECT_QUANTIZEDOPS_H
#define ATTN_DIALECT_QUANTIZEDOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/QuantizedOps.h.inc"

#endif // ATTN_DIALECT_QUANTIZEDOPS_H
