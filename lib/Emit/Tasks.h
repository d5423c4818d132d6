// Parallel loops of one dimension, and the coordinates of their tasks.

#ifndef ATTN_EMIT_TASKS_H
#define ATTN_EMIT_TASKS_H

#include "lib/Emit/Expr.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn {

/// Emits `scf.forall (task) in (count)`.
mlir::scf::ForallOp forEachTask(Expr count,
                                llvm::function_ref<void(Expr)> body);

Expr product(llvm::ArrayRef<Expr> factors);

/// The coordinates of `position` in row-major order among `counts`.
Exprs delinearize(Expr position, llvm::ArrayRef<Expr> counts);

} // namespace attn

#endif // ATTN_EMIT_TASKS_H
