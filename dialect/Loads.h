// Operands that a fused op computes as it loads them.

#ifndef ATTN_DIALECT_LOADS_H
#define ATTN_DIALECT_LOADS_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

namespace attn {

/// The numbers of an attention's matrices, among its operands and its loads.
constexpr unsigned kQuery = 0, kKey = 1, kValue = 2;

/// `op`, or an equal op in its place, that has a load region for each matrix.
LoadRegions addLoadRegions(LoadRegions op);

/// Makes `op` compute a matrix by `region`, which takes the coordinates and
/// then `captures`. It must have load regions, and gains the captures that it
/// lacks.
void setLoad(LoadRegions op, unsigned operand, mlir::Value placeholder,
             mlir::Region &region, mlir::ValueRange captures);

/// The regions that take `op`'s captures.
llvm::SmallVector<mlir::Region *> findCapturingRegions(LoadRegions op);

mlir::Value createPlaceholder(Builder &b, llvm::ArrayRef<Extent> extents,
                              mlir::Type element);

// For verifiers.
llvm::SmallVector<ScalarRegion> describeLoads(LoadRegions op,
                                              mlir::Type coordinate = {});
mlir::LogicalResult verifyLoads(LoadRegions op);

} // namespace attn

#endif // ATTN_DIALECT_LOADS_H
