// Matrix products outside an attention.

#ifndef ATTN_DIALECT_PRODUCTOPS_H
#define ATTN_DIALECT_PRODUCTOPS_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

#define GET_OP_CLASSES
#include "dialect/ProductOps.h.inc"

namespace attn {

/// The destination through which a kernel appends to `cache`.
mlir::Value makeCacheWritable(Builder &b, mlir::Value cache);

} // namespace attn

#endif // ATTN_DIALECT_PRODUCTOPS_H
