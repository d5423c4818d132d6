// The attn dialect's classes, for passes that create or match its ops.

#ifndef ATTN_DIALECT_H
#define ATTN_DIALECT_H

#include "dialect/AttnDialect.h"
#include "dialect/CumulativeOps.h"
#include "dialect/GradientOps.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"

#endif // ATTN_DIALECT_H
