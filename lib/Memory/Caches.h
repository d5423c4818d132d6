// Lets attn.append and tensor.concat write into the caller's cache.
#ifndef ATTN_MEMORY_CACHES_H
#define ATTN_MEMORY_CACHES_H

#include "dialect/Marks.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/IR/Operation.h"

namespace attn {

void registerBufferizableAppend(mlir::DialectRegistry &registry);

/// A result that begins with an argument is built in its own buffer, starting
/// with a marked copy of that argument. Joins must be decomposed already.
void growCachesInResults(mlir::Operation *root);

/// After bufferization, makes each marked copy depend on the two being apart,
/// and marks the outputs that may therefore be an input.
void skipCopiesOfCachesInPlace(mlir::Operation *root);

} // namespace attn

#endif // ATTN_MEMORY_CACHES_H
