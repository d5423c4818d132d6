#ifndef ATTN_TILING_NARROWREGION_H
#define ATTN_TILING_NARROWREGION_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Copies a scalar region of a fused op into `to`, with i32
/// coordinates. Integer arithmetic moves to i32 wherever its bounds prove that
/// the result is the same: a vector holds twice as many, and a GPU needs two
/// instructions for each one in 64 bits.
void narrowRegion(mlir::Region &from, mlir::Region &to);

} // namespace attn

#endif // ATTN_TILING_NARROWREGION_H
