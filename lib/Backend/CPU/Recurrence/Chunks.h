// The CPU's kernels for a recurrence.

#ifndef ATTN_BACKEND_CPU_RECURRENCE_CHUNKS_H
#define ATTN_BACKEND_CPU_RECURRENCE_CHUNKS_H

#include "dialect/RecurrenceOps.h"
#include "lib/Backend/CPU/Simd.h"
#include "lib/Emit/Expr.h"

namespace attn::cpu {

/// The positions in a chunk.
unsigned chooseChunk(const RecurrenceKind &kind);

void emitChunks(Builder &b, ChunksOp op, const Simd &simd);
/// The form for one token, which `emitChunks` chooses.
void emitStep(Builder &b, ChunksOp op, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_RECURRENCE_CHUNKS_H
