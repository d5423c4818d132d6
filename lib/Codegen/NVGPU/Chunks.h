// The lowering of attn.chunks for NVIDIA chips.

#ifndef ATTN_CODEGEN_NVGPU_CHUNKS_H
#define ATTN_CODEGEN_NVGPU_CHUNKS_H

#include "lib/Codegen/Common/Expr.h"
#include "lib/Codegen/Common/Target.h"

namespace attn::nvgpu {

struct BlockNeeds {
  int threads, sharedBytes;
};

/// What a block needs to run `op`. Reports it if the chip cannot give that.
mlir::FailureOr<BlockNeeds> getBlockNeeds(ChunksOp op, const Chip &chip);

/// Emits, at the builder, the code that one block runs for `op`.
void emitChunks(Builder &b, ChunksOp op);

} // namespace attn::nvgpu

#endif // ATTN_CODEGEN_NVGPU_CHUNKS_H
