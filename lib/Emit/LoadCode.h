// Inlines a load region for runs of consecutive elements. This is where every
// back end meets a format, which is why a new one needs no back-end code.

#ifndef ATTN_EMIT_LOADCODE_H
#define ATTN_EMIT_LOADCODE_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"
#include "lib/Emit/Strided.h"

namespace attn {

/// One f32 of an operand of `op`, which is on buffers, whether that operand is
/// stored or computed.
Expr loadElement(LoadRegions op, unsigned operand, llvm::ArrayRef<Expr> point);

/// The table of a read of a load region, and the offset in it for this point.
std::pair<Strided, Expr> locateRead(LoadRegions op, ReadOp read,
                                    llvm::ArrayRef<Expr> point);

/// Lane i is the lane of `table` that the low bits of `indices[i]` name. Both
/// have 8 lanes, or both 16.
using LookUp = Expr (*)(Expr table, Expr indices);

/// One line of a computed operand: all its coordinates are fixed but `axis`.
class LoadLine {
public:
  /// Emits what does not change along the line, such as the number of its page,
  /// its scale and where its bytes begin. `point[axis]` is ignored.
  LoadLine(LoadRegions op, unsigned operand, llvm::ArrayRef<Expr> point,
           unsigned axis);

  /// Those scalars, which are all that two lines differ by.
  Carried carried() { return {fixed, starts}; }

  /// Whether each table that is read along its last dimension has a stride of 1
  /// there. It is the same for all lines.
  Expr isContiguous() const;

  /// Takes out the factors that are the same all along the line, if there are
  /// any, and returns their product. `emit` then leaves them to the caller.
  std::optional<Expr> takeFactor();

  /// Whether each even element comes from the same stored word as the next, so
  /// that runs with a `step` of 2 are cheaper.
  bool sharesWordsInPairs() const;

  /// Elements of the line, as `count` f32s. Lane i is `first + skip + step ·
  /// i`.
  struct Run {
    Expr first;
    int64_t count;
    /// `first` is a multiple of this, and lies within the operand.
    int64_t multiple;
    /// Whether the caller has made sure of `isContiguous`.
    bool isContiguous;
    int64_t skip = 0, step = 1;
    /// With this, a code book of 16 stays in registers. With 16 lanes, so does
    /// any function of a 4-bit field.
    LookUp lookUp = nullptr;
  };
  /// Lanes past the end of the line may hold anything, but read nothing outside
  /// the tables.
  Expr emit(const Run &run) const;

private:
  class Evaluation;

  Builder *builder;
  mlir::Region *region;
  mlir::Value axisArgument, result;
  int64_t length;
  llvm::DenseSet<mlir::Value> varying;
  /// The values that do not vary, and that a varying one or the yield uses.
  llvm::SmallVector<mlir::Value> fixedValues;
  Exprs fixed;
  /// The varying reads, their tables, and the offsets of their fixed indices.
  llvm::SmallVector<ReadOp> reads;
  llvm::SmallVector<Strided> tables;
  Exprs starts;
};

} // namespace attn

#endif // ATTN_EMIT_LOADCODE_H
