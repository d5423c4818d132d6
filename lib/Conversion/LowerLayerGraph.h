// The plain lowering of the layer ops that expandLayerOps leaves.

#ifndef ATTN_CONVERSION_LOWERLAYERGRAPH_H
#define ATTN_CONVERSION_LOWERLAYERGRAPH_H

#include "dialect/AttnDialect.h"
#include "lib/Codegen/Common/Expr.h"

namespace attn {

mlir::Value lowerRotation(Builder &b, RotateOp op);

/// With a position for each sequence the result is still an attn.append, since
/// linalg has no scatter on tensors. Bufferization lowers that.
mlir::Value lowerAppend(Builder &b, AppendOp op);

} // namespace attn

#endif // ATTN_CONVERSION_LOWERLAYERGRAPH_H
