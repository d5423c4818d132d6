// How much memory an allocation asks for.

#ifndef ATTN_MEMORY_BYTESIZE_H
#define ATTN_MEMORY_BYTESIZE_H

#include "lib/Emit/Expr.h"

namespace attn {

/// More than any allocator has, and far from wrapping around in a sum.
constexpr int64_t kTooManyBytes = int64_t{1} << 56;

/// The size of a dense buffer as i64, which saturates at kTooManyBytes.
Expr createByteSize(Builder &b, mlir::MemRefType type,
                    mlir::ValueRange dynamicSizes);

} // namespace attn

#endif // ATTN_MEMORY_BYTESIZE_H
