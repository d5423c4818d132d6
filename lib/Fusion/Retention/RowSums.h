// Retention's stabilisers divide by the sums of the rows of D and of the
// scores. Such a sum is the same retention with a V of ones, so it needs no
// kernel of its own, and takes linear time whenever that would.

#ifndef ATTN_FUSION_RETENTION_ROWSUMS_H
#define ATTN_FUSION_RETENTION_ROWSUMS_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"

namespace attn {

/// A matrix of ones with as many rows as `rows` is long, and one column.
mlir::Value createOnes(Builder &b, Extent rows, mlir::Type element);

/// Finds the sums over the keys of the matrices between `dots` and `product`,
/// and gives each a product with ones to sum in its place. Returns those in the
/// order of the graph.
llvm::SmallVector<MatmulOp> turnRowSumsIntoProducts(MatmulOp dots,
                                                    MatmulOp product);

} // namespace attn

#endif // ATTN_FUSION_RETENTION_ROWSUMS_H
