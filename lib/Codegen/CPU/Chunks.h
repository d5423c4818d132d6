#ifndef ATTN_CODEGEN_CPU_CHUNKS_H
#define ATTN_CODEGEN_CPU_CHUNKS_H

#include "lib/Codegen/CPU/Simd.h"
#include "lib/Codegen/Common/Expr.h"

namespace attn::cpu {

/// Emits, at the builder, the code that one thread runs for `op`.
void emitChunks(Builder &b, ChunksOp op, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_CODEGEN_CPU_CHUNKS_H
