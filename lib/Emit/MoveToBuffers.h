// Moves a fused op from tensors to buffers. Its regions see captures as tables,
// so they go along unchanged.

#ifndef ATTN_EMIT_MOVETOBUFFERS_H
#define ATTN_EMIT_MOVETOBUFFERS_H

#include "dialect/AttnDialect.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"

namespace attn {

/// An op like `op` on `operands`, with its regions and without results.
mlir::DestinationStyleOpInterface rebuildOnBuffers(mlir::RewriterBase &rewriter,
                                                   mlir::Operation *op,
                                                   mlir::ValueRange operands);

/// A memref with the sizes of `op`, all of whose strides are 0. Nothing may
/// read it.
mlir::Value viewNothing(mlir::OpBuilder &b, PlaceholderOp op);

/// Gives an op on tensors buffers of its own. The pipeline bufferizes whole
/// functions; this lets a back end's pass follow attn-fuse directly.
mlir::Operation *moveToBuffers(mlir::DestinationStyleOpInterface op);

} // namespace attn

#endif // ATTN_EMIT_MOVETOBUFFERS_H
