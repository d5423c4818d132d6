// What the graph ops share to infer, verify and reify their results' shapes.
// Private to the dialect.

#ifndef ATTN_DIALECT_SHAPES_H
#define ATTN_DIALECT_SHAPES_H

#include "dialect/Axes.h"
#include "dialect/Verify.h"

namespace attn {

/// Whether `from`, lined up at the left, has 1 wherever it differs from `to`.
inline bool mayLead(Shape from, Shape to) {
  return from.size() <= to.size() &&
         mayBroadcast(from, to.take_front(from.size()));
}

/// Checks the declared result against the inferred one.
mlir::LogicalResult verifyResultShape(mlir::Operation *op);

/// Gives the sizes of `result`: static where its type is, else `sizeOf`'s.
mlir::LogicalResult
reifyAs(mlir::OpBuilder &b, mlir::Value result,
        mlir::ReifiedRankedShapedTypeDims &shapes,
        llvm::function_ref<mlir::OpFoldResult(int64_t)> sizeOf);

mlir::LogicalResult reifyLike(mlir::OpBuilder &b, mlir::Value result,
                              mlir::Value model,
                              mlir::ReifiedRankedShapedTypeDims &shapes);

} // namespace attn

#endif // ATTN_DIALECT_SHAPES_H
