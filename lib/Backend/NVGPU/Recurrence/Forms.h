// The two forms in which a block lowers attn.chunks.

#ifndef ATTN_BACKEND_NVGPU_RECURRENCE_FORMS_H
#define ATTN_BACKEND_NVGPU_RECURRENCE_FORMS_H

#include "dialect/Expr.h"
#include "dialect/RecurrenceOps.h"

namespace attn::nvgpu {

/// The threads that `emitOneToken` takes, each with an f32 of shared memory.
int countOneTokenThreads(const RecurrenceKind &kind);
void emitOneToken(Builder &b, ChunksOp op);

/// Takes the threads and the shared memory of its ChunkMemory.
void emitChunkLoop(Builder &b, ChunksOp op);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RECURRENCE_FORMS_H
