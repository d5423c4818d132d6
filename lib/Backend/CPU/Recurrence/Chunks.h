#ifndef ATTN_BACKEND_CPU_RECURRENCE_CHUNKS_H
#define ATTN_BACKEND_CPU_RECURRENCE_CHUNKS_H

#include "dialect/RecurrenceOps.h"
#include "lib/Backend/CPU/Simd.h"
#include "lib/Emit/Expr.h"

namespace attn::cpu {

/// Emits, at the builder, the code that one thread runs for `op`.
void emitChunks(Builder &b, ChunksOp op, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_RECURRENCE_CHUNKS_H
