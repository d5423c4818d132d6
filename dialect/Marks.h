// Attributes that one pass leaves on ops of any dialect, for another to read.

#ifndef ATTN_DIALECT_MARKS_H
#define ATTN_DIALECT_MARKS_H

#include "llvm/ADT/StringRef.h"

namespace attn {

/// Marks a module that holds nothing but functions that become our kernels.
constexpr llvm::StringLiteral kStandaloneAttr = "attn.standalone";
/// On a tensor.extract or an attn.read: clamps its indices, which are then
/// never an error.
constexpr llvm::StringLiteral kClampAttr = "attn.clamp";
/// Beside that: what is read at an index out of range is never used.
constexpr llvm::StringLiteral kGuardedAttr = "attn.guarded";
/// What messages call an op, in place of its name.
constexpr llvm::StringLiteral kLabelAttr = "attn.label";
/// Marks the linalg.copy that brings a cache from its argument to its result.
constexpr llvm::StringLiteral kCacheAttr = "attn.cache";

} // namespace attn

#endif // ATTN_DIALECT_MARKS_H
