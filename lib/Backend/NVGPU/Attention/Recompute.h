// A slow key loop without tensor cores or shared memory, for the rare warp
// whose result the fast one spoilt. It needs nothing of other warps.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_RECOMPUTE_H
#define ATTN_BACKEND_NVGPU_ATTENTION_RECOMPUTE_H

#include "lib/Backend/NVGPU/Fragment.h"
#include "lib/Backend/Shared/Operands.h"

namespace attn::nvgpu {

struct ThreadRows {
  /// For each row of the thread's own matrix.
  llvm::ArrayRef<Exprs> coordinates;
  Expr lane;
  /// The column of V at which the warp's matrix starts.
  Expr firstColumn;
};

/// Replaces `output` and `state`, whose totals then cover whole rows. Weights
/// stay in f32, and a key without weight adds nothing, whatever V holds.
void recompute(PartialOp op, ThreadRows rows, Fragment &output,
               RowState &state);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_RECOMPUTE_H
