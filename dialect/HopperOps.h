// The Hopper instructions that upstream cannot express.

#ifndef ATTN_DIALECT_HOPPEROPS_H
#define ATTN_DIALECT_HOPPEROPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/HopperOps.h.inc"

#endif // ATTN_DIALECT_HOPPEROPS_H
