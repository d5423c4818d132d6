// Interval arithmetic on a mask region, written as IR that runs once for a
// whole tile of scores.

#ifndef ATTN_ANALYSIS_RANGEEMITTER_H
#define ATTN_ANALYSIS_RANGEEMITTER_H

#include "lib/Analysis/RangeRules.h"
#include "lib/Analysis/RegionValues.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

namespace attn {

/// A range for each coordinate of the score matrix.
using Box = llvm::SmallVector<Range>;

class RangeEmitter {
public:
  /// `rows` bounds every coordinate but the key, and perhaps that too.
  RangeEmitter(Builder &b, RegionValues &values, llvm::ArrayRef<Range> rows);

  /// A copy for the keys from `first` to `last`, which shares what this emitter
  /// has written so far.
  RangeEmitter withKeys(Expr first, Expr last) const;

  /// Writes the ranges that `value` needs and that do not depend on the key, so
  /// that a loop over keys does not repeat them.
  void hoist(mlir::Value value);

  /// Takes `value` to be anything, and so writes no code for it.
  void ignore(mlir::Value value);

  /// Bounds that hold for `value` wherever the coordinates are in their ranges.
  /// Those of any integer but an i1 are i64.
  Range of(mlir::Value value);

  /// Whether the op of `value` has a rule here, and has not wrapped around.
  Expr isKnown(mlir::Value value);

private:
  /// In the value's own type, and valid even if it is not known.
  Range boundsOf(mlir::Value value) { return find(value).range; }
  Estimate find(mlir::Value value);
  Estimate compute(mlir::Value value);
  Range computePoint(mlir::Value value);
  Range computeRead(ReadOp read);
  void remember(mlir::Value value, Range range);

  Builder *b;
  RegionValues *values;
  llvm::DenseMap<mlir::Value, Estimate> found;
};

/// The `i` of `i < 0 ? i + n : i`, an index that may count from the end.
mlir::Value matchIndexFromEnd(mlir::Value index);

} // namespace attn

#endif // ATTN_ANALYSIS_RANGEEMITTER_H
