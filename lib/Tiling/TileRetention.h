// Writes the loops of tasks that stand for one attn.retention.

#ifndef ATTN_TILING_TILERETENTION_H
#define ATTN_TILING_TILERETENTION_H

#include "lib/Target/Backend.h"

namespace attn {

/// Replaces `op`, which is on memrefs.
mlir::LogicalResult tileRetention(RetentionOp op, const Backend &backend);

} // namespace attn

#endif // ATTN_TILING_TILERETENTION_H
