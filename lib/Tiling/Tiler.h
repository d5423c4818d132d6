// Writes the loops of tasks that stand for one attn.attention.

#ifndef ATTN_TILING_TILER_H
#define ATTN_TILING_TILER_H

#include "lib/Target/Backend.h"

namespace attn {

struct TilingOptions {
  /// For calls with few queries (mostDecodedQueries), and for all others.
  ScheduleAttr decode, prefill;
  /// For more queries than `decode` takes that still do not fill the machine.
  /// Null where they always do.
  ScheduleAttr shares;
};

/// Replaces `op`, which is on memrefs. Remarks say which tiles are skipped.
void tileAttention(AttentionOp op, const Backend &backend,
                   const TilingOptions &options);

} // namespace attn

#endif // ATTN_TILING_TILER_H
