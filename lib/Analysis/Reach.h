// Searches up and down a graph of tensors, through the ops that a caller names.

#ifndef ATTN_ANALYSIS_REACH_H
#define ATTN_ANALYSIS_REACH_H

#include "mlir/IR/Operation.h"
#include "llvm/ADT/SetVector.h"

namespace attn {

using OpTest = llvm::function_ref<bool(mlir::Operation *)>;

/// The ops that make `tensor` and, nearest first, those that make the tensor
/// operands of any that `passes`. It looks at no more than `limit` tensors.
llvm::SetVector<mlir::Operation *> findAbove(mlir::Value tensor, OpTest passes,
                                             size_t limit = SIZE_MAX);

/// The ops that use `tensor` and, nearest first, those that use the results of
/// any that `passes`. An op also uses the tensors that its body reads.
llvm::SetVector<mlir::Operation *> findBelow(mlir::Value tensor, OpTest passes,
                                             size_t limit = SIZE_MAX);

} // namespace attn

#endif // ATTN_ANALYSIS_REACH_H
