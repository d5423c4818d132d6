// Lets attn.append write into the caller's cache.
#ifndef ATTN_MEMORY_CACHES_H
#define ATTN_MEMORY_CACHES_H

#include "mlir/IR/DialectRegistry.h"
#include "mlir/IR/Operation.h"

namespace attn {

/// Marks the linalg.copy that brings a cache from its argument to its result.
constexpr llvm::StringLiteral kCacheAttr = "attn.cache";

void registerBufferizableAppend(mlir::DialectRegistry &registry);

/// After bufferization, makes each such copy depend on the two being apart.
void skipCopiesOfCachesInPlace(mlir::Operation *root);

} // namespace attn

#endif // ATTN_MEMORY_CACHES_H
