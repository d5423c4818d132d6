// Writes the loops of tasks that stand for one attn.retention.

#ifndef ATTN_TRANSFORMS_TILING_TILERETENTION_H
#define ATTN_TRANSFORMS_TILING_TILERETENTION_H

#include "lib/Codegen/Common/Target.h"

namespace attn {

/// Replaces `op`, which is on memrefs.
mlir::LogicalResult tileRetention(RetentionOp op, const Target &target);

} // namespace attn

#endif // ATTN_TRANSFORMS_TILING_TILERETENTION_H
