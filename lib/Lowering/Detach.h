// What attn-detach may leave out.

#ifndef ATTN_LOWERING_DETACH_H
#define ATTN_LOWERING_DETACH_H

#include "llvm/ADT/StringRef.h"

namespace attn {

/// Marks a call of an intrinsic without which a kernel is only slower.
constexpr llvm::StringLiteral kOnlyForSpeedAttr = "attn.only_for_speed";

} // namespace attn

#endif // ATTN_LOWERING_DETACH_H
