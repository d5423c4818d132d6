#ifndef ATTN_CODEGEN_HOST_LINALGTASKS_H
#define ATTN_CODEGEN_HOST_LINALGTASKS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {

/// Replaces a linalg op on buffers by a one-dimensional scf.forall. A task
/// computes one output element if `perElement`, and else a run of them. Each
/// element is reduced in order by one task, so no result depends on the number
/// of threads.
void replaceWithTasks(mlir::linalg::LinalgOp op, bool perElement);

} // namespace attn

#endif // ATTN_CODEGEN_HOST_LINALGTASKS_H
