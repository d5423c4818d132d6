// Writes the loops of tasks that stand for one attention or recurrence.

#ifndef ATTN_TILING_TILER_H
#define ATTN_TILING_TILER_H

#include "dialect/RecurrenceOps.h"
#include "lib/Tiling/ChooseSchedule.h"
#include "lib/Tiling/Grid.h"

namespace attn {

/// Whether a call takes the decode schedule.
Expr hasFewQueries(const Buffers &buffers, const Backend &backend,
                   const Schedules &schedules);

/// Replaces `op`, which is on memrefs. Remarks say which tiles are skipped.
mlir::LogicalResult tileAttention(AttentionOp op, const Backend &backend,
                                  llvm::StringRef overrides);

/// Replaces `op`, which is on memrefs.
mlir::LogicalResult tileRecurrence(LinearAttentionOp op,
                                   const Backend &backend);

} // namespace attn

#endif // ATTN_TILING_TILER_H
