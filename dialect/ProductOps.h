// Matrix products outside an attention.

#ifndef ATTN_DIALECT_PRODUCTOPS_H
#define ATTN_DIALECT_PRODUCTOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/ProductOps.h.inc"

#endif // ATTN_DIALECT_PRODUCTOPS_H
