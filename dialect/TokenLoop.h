// A recurrence as its definition: a loop over the tokens, of linalg ops. In f64
// this is the reference, so it is deliberately plain.

#ifndef ATTN_DIALECT_TOKENLOOP_H
#define ATTN_DIALECT_TOKENLOOP_H

#include "dialect/MapTensors.h"
#include "dialect/RecurrenceOps.h"

namespace attn {

/// ChunkOps.td has the meanings.
struct TokenRule {
  /// What it computes in.
  mlir::Type type;
  /// That of the states, but with a 1 in place of the number of sequences.
  Exprs batch;
  bool delta = false, grouped = false, gatesValues = false;
  double scale = 1;
  bool wantsResiduals = false;
  /// The positions between checkpoints, or 0 for none.
  int64_t every = 0;
};

/// Takes the inputs of `operands`, in which `beta` has no columns, and gives
/// the results in the place of the destinations.
RecurrenceOperands runTokenLoop(Builder &b, const RecurrenceOperands &operands,
                                const TokenRule &rule);

/// The sequence that each token belongs to, as a tensor of `index`.
mlir::Value findOwners(Builder &b, mlir::Value sequences, Expr tokens);

} // namespace attn

#endif // ATTN_DIALECT_TOKENLOOP_H
