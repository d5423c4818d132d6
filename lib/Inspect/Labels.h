// Short texts for the ops and values of a graph.
#ifndef ATTN_INSPECT_LABELS_H
#define ATTN_INSPECT_LABELS_H

#include "mlir/IR/AsmState.h"
#include "mlir/IR/Operation.h"

namespace attn {

/// What an op does, such as `mask causal top_left` or `i − j < window`.
std::string describeOp(mlir::Operation *op, mlir::AsmState &state);

/// A value's type, such as `f32[batch, ?, 64]`, with the DSL's names for sizes.
std::string describeType(mlir::Value value);

/// `file:line`, or an importer's name for the op. May be empty.
std::string describePlace(mlir::Location place);

} // namespace attn

#endif // ATTN_INSPECT_LABELS_H
