// The plain lowering of retention's graph ops, for attn-lower-graph.

#ifndef ATTN_LOWERING_LOWERRETENTIONGRAPH_H
#define ATTN_LOWERING_LOWERRETENTIONGRAPH_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"

namespace attn {

/// Each gives the op's result, computed by linalg ops.
mlir::Value lowerRetentionOp(Builder &b, DecayOp op);
mlir::Value lowerRetentionOp(Builder &b, ReadStateOp op);
mlir::Value lowerRetentionOp(Builder &b, UpdateStateOp op);
mlir::Value lowerRetentionOp(Builder &b, GroupNormOp op);

} // namespace attn

#endif // ATTN_LOWERING_LOWERRETENTIONGRAPH_H
