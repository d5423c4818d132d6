// What the back ends share to lower attn.chunks.

#ifndef ATTN_BACKEND_SHARED_CHUNKS_H
#define ATTN_BACKEND_SHARED_CHUNKS_H

#include "dialect/RecurrenceOps.h"
#include "lib/Backend/Shared/Operands.h"
#include "lib/Emit/RowEpilogue.h"

namespace attn {

/// The operands of one attn.chunks. Positions and rows have index type.
struct ChunkOperands {
  ChunkOperands(Builder &b, ChunksOp op);

  /// γ^age of a constant decay, and 1 without one.
  Expr power(Expr age) const;
  /// Whether K and V, or Q and the output, have a row at a position.
  Expr hasKey(Expr position) const;
  Expr hasQuery(Expr position) const;
  /// The batch coordinates and the query at a position.
  Exprs coordinatesAt(Expr position) const;
  /// The same operands for one of the `heads` that share the state.
  ChunkOperands forHead(Expr head) const;

  mutable ChunksOp op;
  RecurrenceKind kind;
  /// `query` and `output` are matrices, those of the first head.
  Strided query, key, value, initial, final;
  /// A gate or a beta that ignores the position has a row stride of 0.
  std::optional<Strided> gate, beta, output, residuals, checkpoints;
  Expr hasInitial, hasFinal, begin, end, offset, heads;
  Exprs batch;
  RowEpilogue epilogue;
  Expr firstColumn;
  double queryScale, keyScale;

private:
  /// The strides of the heads.
  Expr nextQuery, nextOutput;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_CHUNKS_H
