// The sizes of an scf.if's results, where both sides write into one tensor.

#ifndef ATTN_SIZES_BRANCHSIZES_H
#define ATTN_SIZES_BRANCHSIZES_H

#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace attn {

/// An extent that is static, or lies outside `branch`, and that both sides take
/// the size of `result` from.
std::optional<Extent> findCommonSource(mlir::scf::IfOp branch, Extent result);

/// A pattern that asks that extent in place of the result.
mlir::LogicalResult resolveSizeOfBranch(mlir::tensor::DimOp op,
                                        mlir::PatternRewriter &rewriter);

} // namespace attn

#endif // ATTN_SIZES_BRANCHSIZES_H
