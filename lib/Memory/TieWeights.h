// Exporters store tied embeddings twice, and often transpose one of the two.
#ifndef ATTN_MEMORY_TIEWEIGHTS_H
#define ATTN_MEMORY_TIEWEIGHTS_H

#include "mlir/IR/BuiltinOps.h"

namespace attn {

/// Where a table that is only looked up equals a matrix that has other uses,
/// or its transpose, looks it up in that matrix.
void tieWeights(mlir::ModuleOp module);

} // namespace attn

#endif // ATTN_MEMORY_TIEWEIGHTS_H
