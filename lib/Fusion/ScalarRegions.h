// Rewrites of the score and mask regions of attn.attention.

#ifndef ATTN_FUSION_SCALARREGIONS_H
#define ATTN_FUSION_SCALARREGIONS_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Regions.h"

namespace attn {

/// Folds within the regions, and drops those and the captures that do nothing.
void simplifyRegions(AttentionOp op);

/// Gives an empty region of `op` its block, with `leading` floats before the
/// coordinates, and returns a builder in that.
Builder startRegion(AttentionOp op, mlir::Region &region, unsigned leading);

/// Copies the code for `wanted` into the region of `op` that `b` is in. `from`
/// takes `leading`, the same coordinates and `captures`, which `op` gains.
mlir::Value copyInto(Builder &b, AttentionOp op, mlir::ValueRange leading,
                     mlir::Region &from, mlir::ValueRange captures,
                     mlir::Value wanted);

/// The TableReader for a table that is still a tensor.
Expr readTensor(ReadOp read, Expr tensor, llvm::ArrayRef<Expr> indices);

/// Writes a region into the body of a linalg op, where its tables are tensors.
Expr inlineOnTensors(Builder &b, mlir::Region &region,
                     mlir::ValueRange arguments);

/// Moves the constant factors that the score meets first to the op's `scale`.
void absorbScale(AttentionOp op);

std::optional<double> asNumber(mlir::Value value);

/// The constant that `op` multiplies its first operand by.
std::optional<double> getFactor(mlir::Operation *op);

/// Multiplies `scale` by `factor`, if back ends can apply the product.
bool tryScale(double &scale, double factor);

/// Hides the keys for which one of `conditions` is false. They are values of
/// the score region that do not depend on the score.
void addToMask(AttentionOp op, llvm::ArrayRef<mlir::Value> conditions);

} // namespace attn

#endif // ATTN_FUSION_SCALARREGIONS_H
