// Calls of LLVM intrinsics, for instructions that no dialect has an op for.

#ifndef ATTN_EMIT_INTRINSIC_H
#define ATTN_EMIT_INTRINSIC_H

#include "lib/Emit/Expr.h"

namespace attn {

Expr callIntrinsic(const llvm::Twine &name, mlir::Type result,
                   llvm::ArrayRef<Expr> operands);

} // namespace attn

#endif // ATTN_EMIT_INTRINSIC_H
