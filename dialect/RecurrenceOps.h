// Attention in linear time: the ops that carry a state.

#ifndef ATTN_DIALECT_RECURRENCEOPS_H
#define ATTN_DIALECT_RECURRENCEOPS_H

#include "dialect/AttnDialect.h"

namespace attn {

/// What a state's decay varies with.
enum class Gating : uint8_t { None, Constant, Token, KeyChannel, ValueChannel };

/// What decides the kernel of a recurrence.
struct RecurrenceKind {
  /// That of Q, K and V.
  mlir::Type elementType;
  /// Either may be ShapedType::kDynamic.
  int64_t keyWidth = 0, valueWidth = 0;
  Gating gating = Gating::None;
  bool delta = false, grouped = false;
};

/// The operands of an attn.linear_attention, of which most may be null.
struct RecurrenceOperands {
  mlir::Value query, key, value, gate, beta, state, sequences, offset;
  mlir::Value output, residuals, checkpoints, finalState;
};

} // namespace attn

#define GET_OP_CLASSES
#include "dialect/RecurrenceOps.h.inc"

#endif // ATTN_DIALECT_RECURRENCEOPS_H
