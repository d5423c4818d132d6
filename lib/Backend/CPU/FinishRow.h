// The epilogue of one finished row, with its columns along the lanes.

#ifndef ATTN_BACKEND_CPU_FINISHROW_H
#define ATTN_BACKEND_CPU_FINISHROW_H

#include "lib/Backend/CPU/Vectors.h"
#include "lib/Emit/RowEpilogue.h"

namespace attn::cpu {

/// `width` f32 values in one row of a scratch buffer, padded to whole vectors.
struct ScratchRow {
  const Buffer &buffer;
  Expr row, width;
  int64_t lanes;
};

/// Rewrites the row in place. `coordinates` holds its batch and its query.
void applyEpilogue(const RowEpilogue &epilogue, const ScratchRow &row,
                   llvm::ArrayRef<Expr> coordinates);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_FINISHROW_H
