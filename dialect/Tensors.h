// The sizes and types of tensors, for code that writes ops on them.

#ifndef ATTN_DIALECT_TENSORS_H
#define ATTN_DIALECT_TENSORS_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

namespace attn {

Expr sizeOf(Builder &b, Extent extent);
Exprs sizesOf(Builder &b, mlir::Value shaped);

/// An uninitialised tensor of `type`. Its dynamic sizes come from `sizes`.
mlir::Value createEmpty(Builder &b, mlir::Type type,
                        llvm::ArrayRef<Expr> sizes);
mlir::Value createEmptyLike(Builder &b, mlir::Value tensor);

/// The type that `op` computes in: f32, or f64 if it touches one.
mlir::Type getComputeType(mlir::Operation *op);

} // namespace attn

#endif // ATTN_DIALECT_TENSORS_H
