// Interval arithmetic on a mask region, written as IR that runs once for a
// whole tile of scores.

#ifndef ATTN_ANALYSIS_RANGEEMITTER_H
#define ATTN_ANALYSIS_RANGEEMITTER_H

#include "lib/Analysis/RegionValues.h"
#include "lib/Codegen/Common/Expr.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

namespace attn {

/// Inclusive bounds. Integers of any type are bounded by signed i64s. For an
/// i1, `low` means "true throughout" and `high` "true somewhere, perhaps". For
/// a float, NaN means that nothing is known.
struct Range {
  Expr low, high;

  bool isPoint() const { return low.value() == high.value(); }
  Carried carried() { return {low, high}; }
};

/// A range for each coordinate of the score matrix.
using Box = llvm::SmallVector<Range>;

class RangeEmitter {
public:
  /// `rows` bounds every coordinate but the key.
  RangeEmitter(Builder &b, RegionValues &values, llvm::ArrayRef<Range> rows);

  /// A copy for the keys from `first` to `last`, which shares what this emitter
  /// has written so far.
  RangeEmitter withKeys(Expr first, Expr last) const;

  /// Writes the ranges that `value` needs and that do not depend on the key, so
  /// that a loop over keys does not repeat them.
  void hoist(mlir::Value value);

  /// Bounds that hold for `value` wherever the coordinates are in their ranges.
  Range of(mlir::Value value);

private:
  Range compute(mlir::Value value);
  Range computePoint(mlir::Value value);
  Range computeRead(ReadOp read);
  Range computeBoolean(mlir::Operation *op);
  Range computeInteger(mlir::Operation *op);
  Range computeSum(mlir::Operation *op);
  Range computeDivision(mlir::Operation *op);
  Range computeFloat(mlir::Operation *op);
  Range compare(mlir::arith::CmpIOp op);
  Range compare(mlir::arith::CmpFOp op);
  Range choose(mlir::arith::SelectOp op);

  Range unknown(mlir::Type type);
  Range unless(Expr valid, Range range, mlir::Type type);
  Range fitted(Expr valid, Range range, mlir::Value result);
  Expr isWithin(mlir::Value value, int64_t lowest, int64_t highest);

  Builder *b;
  RegionValues *values;
  llvm::DenseMap<mlir::Value, Range> known;
};

} // namespace attn

#endif // ATTN_ANALYSIS_RANGEEMITTER_H
