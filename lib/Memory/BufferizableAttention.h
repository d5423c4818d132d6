#ifndef ATTN_MEMORY_BUFFERIZABLEATTENTION_H
#define ATTN_MEMORY_BUFFERIZABLEATTENTION_H

#include "mlir/IR/DialectRegistry.h"

namespace attn {

/// Teaches one-shot bufferization about `attn.attention`.
void registerBufferizableAttention(mlir::DialectRegistry &registry);

} // namespace attn

#endif // ATTN_MEMORY_BUFFERIZABLEATTENTION_H
