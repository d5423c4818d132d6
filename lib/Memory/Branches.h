// Gives the results of an scf.if buffers that lie outside it.
#ifndef ATTN_MEMORY_BRANCHES_H
#define ATTN_MEMORY_BRANCHES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

/// Each side stores what is only returned in the caller's buffer, and what else
/// it makes in a temporary that both share. The results of `function` must be
/// materialised in arguments already.
void placeResultsOfBranches(mlir::func::FuncOp function);

} // namespace attn

#endif // ATTN_MEMORY_BRANCHES_H
