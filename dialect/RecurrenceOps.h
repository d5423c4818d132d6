// Attention in linear time: the ops that carry a state.

#ifndef ATTN_DIALECT_RECURRENCEOPS_H
#define ATTN_DIALECT_RECURRENCEOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/RecurrenceOps.h.inc"

#endif // ATTN_DIALECT_RECURRENCEOPS_H
