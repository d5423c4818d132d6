// Where the run-time sizes of tensors come from.

#ifndef ATTN_SIZES_SIZES_H
#define ATTN_SIZES_SIZES_H

#include "dialect/Pointwise.h"
#include "dialect/Tensors.h"
#include "lib/Emit/Expr.h"
#include "lib/Emit/Scope.h"
#include "mlir/Dialect/Utils/ReshapeOpsUtils.h"

namespace attn {

/// The extent that `extent` takes its size from, one op further up.
std::optional<Extent> findSource(Extent extent);

/// Whether a reshape to or from `fine` only adds or drops units.
bool isOfUnits(mlir::Value fine,
               llvm::ArrayRef<mlir::ReassociationIndices> groups);

/// Whether `op` gives the quotient or the remainder of two integers.
bool isIntegerDivision(mlir::Operation *op);

/// Rewrites the sizes of intermediate tensors in terms of the inputs', so that
/// no tensor stays alive for its size alone. Also folds, and drops dead ops.
void resolveSizes(Scope &scope);

} // namespace attn

#endif // ATTN_SIZES_SIZES_H
