// What the back ends share to lower attn.chunks.
//
// For a chunk of n positions, with S the state before it and D[i, j] = γ^(i−j)
// for j ≤ i:
//
//   O = (Q Kᵀ ⊙ D) V + γ^(i+1) · Q S
//   S ← γⁿ S + (γ^(n−1−j) · K)ᵀ V
//
// No power of γ is negative, so nothing overflows however long the sequence.

#ifndef ATTN_BACKEND_SHARED_CHUNKS_H
#define ATTN_BACKEND_SHARED_CHUNKS_H

#include "dialect/RecurrenceOps.h"
#include "lib/Backend/Shared/Operands.h"
#include "lib/Emit/RowEpilogue.h"

namespace attn {

/// The operands of one attn.chunks. Positions and rows have index type.
struct ChunkOperands {
  ChunkOperands(Builder &b, ChunksOp op);

  Expr power(Expr age) const;
  /// Whether K and V, or Q and the output, have a row at a position.
  Expr hasKey(Expr position) const;
  Expr hasQuery(Expr position) const;
  /// The batch coordinates and the query at a position.
  Exprs coordinatesAt(Expr position) const;

  mutable ChunksOp op;
  Strided query, key, value, initial, final;
  std::optional<Strided> output;
  Expr hasInitial, hasFinal, begin, end, offset;
  Exprs batch;
  RowEpilogue epilogue;
  Expr firstColumn;
  double scale;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_CHUNKS_H
