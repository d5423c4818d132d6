// The run-time sizes of tensors and memrefs.

#ifndef ATTN_SIZES_SIZES_H
#define ATTN_SIZES_SIZES_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"
#include "lib/Emit/Scope.h"
#include "mlir/Dialect/Utils/ReshapeOpsUtils.h"

namespace attn {

Expr sizeOf(Builder &b, Extent extent);
Exprs sizesOf(Builder &b, mlir::Value shaped);

/// The extent that `extent` takes its size from, one op further up.
std::optional<Extent> findSource(Extent extent);

/// Whether a reshape to or from `fine` only adds or drops units.
bool isOfUnits(mlir::Value fine,
               llvm::ArrayRef<mlir::ReassociationIndices> groups);

/// An uninitialised tensor of `type`. Its dynamic sizes come from `sizes`.
mlir::Value createEmpty(Builder &b, mlir::Type type,
                        llvm::ArrayRef<Expr> sizes);

/// The type that `op` computes in: f32, or f64 if it touches one.
mlir::Type getComputeType(mlir::Operation *op);

/// Whether `op` is an arith or math op on tensors.
bool isElementwiseOnTensors(mlir::Operation *op);

/// Whether `op` gives the quotient or the remainder of two integers.
bool isIntegerDivision(mlir::Operation *op);

/// Rewrites the sizes of intermediate tensors in terms of the inputs', so that
/// no tensor stays alive for its size alone. Also folds, and drops dead ops.
void resolveSizes(Scope &scope);

} // namespace attn

#endif // ATTN_SIZES_SIZES_H
