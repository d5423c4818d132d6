// Lets attn.append write into the caller's cache.
#ifndef ATTN_MEMORY_CACHES_H
#define ATTN_MEMORY_CACHES_H

#include "dialect/Marks.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/IR/Operation.h"

namespace attn {

void registerBufferizableAppend(mlir::DialectRegistry &registry);

/// After bufferization, makes each such copy depend on the two being apart.
void skipCopiesOfCachesInPlace(mlir::Operation *root);

} // namespace attn

#endif // ATTN_MEMORY_CACHES_H
