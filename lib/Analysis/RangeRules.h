// What each scalar op does to ranges of its operands, written as IR.
//
// An integer rule computes in the op's own width, with nothing that depends on
// that width. test/Unit can therefore check it on all ranges of a few bits.

#ifndef ATTN_ANALYSIS_RANGERULES_H
#define ATTN_ANALYSIS_RANGERULES_H

#include "lib/Emit/Expr.h"

namespace attn {

/// Inclusive bounds. Integers are signed. For an i1, `low` means "true
/// throughout" and `high` "true somewhere, perhaps". Floats that may be NaN
/// have NaN for both.
struct Range {
  Expr low, high;

  bool isPoint() const { return low.value() == high.value(); }
  Carried carried() { return {low, high}; }
};

/// What a rule finds. Unless `isKnown`, `range` means nothing. If it is, the op
/// has not wrapped around, and stays known on any narrower operands.
struct Estimate {
  Range range;
  Expr isKnown;

  /// Bounds that hold either way.
  Range orEverything() const;
};

/// The type that bounds have: i64 for an index.
mlir::Type getBoundType(mlir::Type type);

/// All the values of `type`.
Range everything(Builder &b, mlir::Type type);
Range hull(Range lhs, Range rhs);

/// Whether every value of `op` is a scalar of at most 64 bits.
bool hasRanges(mlir::Operation *op);

/// The first result of `op`, which `hasRanges`. The code never traps.
Estimate estimate(Builder &b, mlir::Operation *op,
                  llvm::ArrayRef<Range> operands);

} // namespace attn

#endif // ATTN_ANALYSIS_RANGERULES_H
