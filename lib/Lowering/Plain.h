// Plain spellings that attn-differentiate shares with the lowerings.

#ifndef ATTN_LOWERING_PLAIN_H
#define ATTN_LOWERING_PLAIN_H

#include "lib/Emit/RowEpilogue.h"

namespace attn {

/// The linalg.generic of a Pointwise op, or of an arith or math op on tensors.
mlir::Value lowerToMap(Builder &b, mlir::Operation *op);

/// Graph ops that apply `epilogue` to a tensor of f32 rows.
mlir::Value applyEpilogue(Builder &b, const RowEpilogue &epilogue,
                          mlir::Value rows);

} // namespace attn

#endif // ATTN_LOWERING_PLAIN_H
