// The lowering of attn.chunks for NVIDIA chips.

#ifndef ATTN_BACKEND_NVGPU_RECURRENCE_CHUNKS_H
#define ATTN_BACKEND_NVGPU_RECURRENCE_CHUNKS_H

#include "lib/Target/Backend.h"

namespace attn::nvgpu {

/// Nothing if no shape fits the chip.
std::optional<ChunkShape> chooseChunks(const Problem &problem,
                                       const Chip &chip);

struct BlockNeeds {
  int threads, sharedBytes;
};

/// What a block needs to run `op`. Reports it if the chip cannot give that.
mlir::FailureOr<BlockNeeds> getBlockNeeds(ChunksOp op, const Chip &chip);

/// Emits, at the builder, the code that one block runs for `op`.
void emitChunks(Builder &b, ChunksOp op);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RECURRENCE_CHUNKS_H
