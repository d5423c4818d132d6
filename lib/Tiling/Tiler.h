// Writes the loops of tasks that stand for one attn.attention.

#ifndef ATTN_TILING_TILER_H
#define ATTN_TILING_TILER_H

#include "dialect/AttnDialect.h"

namespace attn {

struct TilingOptions {
  /// For calls with few queries (mostDecodedQueries), and for all others.
  ScheduleAttr decode, prefill;
  /// On a GPU, for more queries than `decode` takes that still do not fill it.
  ScheduleAttr shares;
  bool forGpu = false;
};

/// Replaces `op`, which is on memrefs. Remarks say which tiles are skipped.
void tileAttention(AttentionOp op, const TilingOptions &options);

} // namespace attn

#endif // ATTN_TILING_TILER_H
