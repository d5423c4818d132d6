// How checks of data are marked, for the passes that place and lower them.

#ifndef ATTN_EMIT_CHECKREGIONS_H
#define ATTN_EMIT_CHECKREGIONS_H

#include "mlir/IR/Operation.h"

namespace attn {

/// Marks an scf.execute_region that holds a check of data. Unless it has a loop
/// of tasks, it is to become one task.
constexpr llvm::StringLiteral kCheckAttr = "attn.check";
/// On an attn.require: its one value holds the bits of an f64.
constexpr llvm::StringLiteral kRealAttr = "attn.real";

inline bool isInCheckRegion(mlir::Operation *op) {
  while (op && !op->hasAttr(kCheckAttr))
    op = op->getParentOp();
  return op != nullptr;
}

} // namespace attn

#endif // ATTN_EMIT_CHECKREGIONS_H
