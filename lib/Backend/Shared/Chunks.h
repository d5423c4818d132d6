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

#include "lib/Backend/Shared/Operands.h"
#include "lib/Backend/Shared/RowEpilogue.h"
#include "lib/Target/Schedule.h"

namespace attn {

struct ChunkShape {
  /// Positions in a chunk; a multiple of 16.
  unsigned chunk = 0;
  /// How many tasks share the columns of one state.
  int64_t slices = 1;
};

/// Nothing if no shape fits the chip.
std::optional<ChunkShape> chooseGpuChunks(const Problem &problem,
                                          const Chip &chip);
ChunkShape chooseCpuChunks();

inline std::optional<ChunkShape> chooseChunks(const Problem &problem,
                                              const Target &target) {
  return target.gpu ? chooseGpuChunks(problem, *target.gpu) : chooseCpuChunks();
}

/// γ^age, from the `decay` region of attn.retention or attn.chunks.
Expr inlineDecay(mlir::Region &decay, mlir::ValueRange captures,
                 llvm::ArrayRef<Expr> batch, Expr age,
                 TableReader reader = readTable);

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
