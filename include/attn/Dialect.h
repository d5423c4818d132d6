// The attn dialect's classes, for passes that create or match its ops.

#ifndef ATTN_DIALECT_H
#define ATTN_DIALECT_H

#include "dialect/AttnDialect.h"

#endif // ATTN_DIALECT_H
