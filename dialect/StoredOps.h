// Reads what earlier releases stored.

#ifndef ATTN_DIALECT_STOREDOPS_H
#define ATTN_DIALECT_STOREDOPS_H

#include "dialect/AttnDialect.h"

#define GET_OP_CLASSES
#include "dialect/StoredOps.h.inc"

namespace attn {

/// Replaces the ops of earlier releases by today's. Bytecode does this as it is
/// read, and attn-convert-foreign does it for text.
mlir::LogicalResult upgradeStoredOps(mlir::Operation *root);

} // namespace attn

#endif // ATTN_DIALECT_STOREDOPS_H
