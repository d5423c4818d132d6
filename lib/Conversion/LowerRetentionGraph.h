// The plain lowering of retention's graph ops, for attn-lower-graph.

#ifndef ATTN_CONVERSION_LOWERRETENTIONGRAPH_H
#define ATTN_CONVERSION_LOWERRETENTIONGRAPH_H

#include "dialect/AttnDialect.h"
#include "lib/Codegen/Common/Expr.h"

namespace attn {

/// Each gives the op's result, computed by linalg ops.
mlir::Value lowerRetentionOp(Builder &b, DecayOp op);
mlir::Value lowerRetentionOp(Builder &b, ReadStateOp op);
mlir::Value lowerRetentionOp(Builder &b, UpdateStateOp op);
mlir::Value lowerRetentionOp(Builder &b, GroupNormOp op);

} // namespace attn

#endif // ATTN_CONVERSION_LOWERRETENTIONGRAPH_H
