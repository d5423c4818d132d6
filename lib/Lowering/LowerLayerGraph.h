// The plain lowering of the layer ops that expandLayerOps leaves.

#ifndef ATTN_LOWERING_LOWERLAYERGRAPH_H
#define ATTN_LOWERING_LOWERLAYERGRAPH_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"

namespace attn {

mlir::Value lowerRotation(Builder &b, RotateOp op);

/// In a kernel, one with a position for each sequence stays an attn.append,
/// since linalg has no scatter on tensors. attn-bufferize lowers that.
mlir::Value lowerAppend(Builder &b, AppendOp op);

} // namespace attn

#endif // ATTN_LOWERING_LOWERLAYERGRAPH_H
