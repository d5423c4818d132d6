#ifndef ATTN_EMIT_WIDENFLOATS_H
#define ATTN_EMIT_WIDENFLOATS_H

#include "lib/Emit/Expr.h"

namespace attn {

/// Makes `region` compute in `wide` wherever it computes in a narrower float.
/// Its arguments and results keep their types. So does a computation that ends
/// in an integer, where a change in rounding would pick another table entry.
void widenFloats(mlir::Region &region, mlir::FloatType wide);

/// A float, or a tensor of floats, converted to another element type.
mlir::Value convertFloats(Builder &b, mlir::Value value, mlir::Type element);

} // namespace attn

#endif // ATTN_EMIT_WIDENFLOATS_H
