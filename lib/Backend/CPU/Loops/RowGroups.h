// Finds neighbouring linalg ops that can take turns on one row after another,
// as those of a layer norm can. The row then stays in the cache, and the
// threads meet once.

#ifndef ATTN_BACKEND_CPU_LOOPS_ROWGROUPS_H
#define ATTN_BACKEND_CPU_LOOPS_ROWGROUPS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn::cpu {

/// The first `depth` long loops of each op number the same rows, and no op
/// touches what another writes for a different row.
struct RowGroup {
  llvm::SmallVector<mlir::linalg::LinalgOp> ops;
  size_t depth = 0;
};

/// The group around a reduction along rows. It holds `op` alone if that is
/// another kind of op.
RowGroup findRowGroup(mlir::linalg::LinalgOp op);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_LOOPS_ROWGROUPS_H
