// A broadcast that is decided at the call: a view of one dimension whose step
// is 0 if the dimension is 1 long, and 1 if it has its full size already.

#ifndef ATTN_SIZES_STRETCH_H
#define ATTN_SIZES_STRETCH_H

#include "dialect/Expr.h"

namespace attn {

struct Stretch {
  /// What `op` does, if `apply` made it.
  static std::optional<Stretch> match(mlir::Operation *op);

  /// A tensor.extract_slice of `tensor`, stretched along `dimension`.
  mlir::Value apply(Builder &b, mlir::Value tensor, int64_t dimension) const;

  int64_t axis;
  mlir::OpFoldResult size, step;
};

} // namespace attn

#endif // ATTN_SIZES_STRETCH_H
