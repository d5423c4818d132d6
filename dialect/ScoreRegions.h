#ifndef ATTN_DIALECT_SCOREREGIONS_H
#define ATTN_DIALECT_SCOREREGIONS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Gives an empty scalar region of an op with ScoreRegions a body that yields
/// its first argument. The builder is left before that yield.
void addIdentityBody(mlir::OpBuilder &b, mlir::Region &region);

} // namespace attn

#endif // ATTN_DIALECT_SCOREREGIONS_H
