// The addresses of a memref's elements.

#ifndef ATTN_EMIT_STRIDED_H
#define ATTN_EMIT_STRIDED_H

#include "dialect/Axes.h"
#include "lib/Emit/Expr.h"

namespace attn {

/// A memref as an allocation and the arithmetic that finds an element in it.
/// Everything counts elements and has index type.
struct Strided {
  Strided(Builder &b, mlir::Value memref);
  /// The operand that `which` numbers. They all have one rank.
  static Strided choose(mlir::ValueRange operands, Expr which);

  /// The offset from `base` of the element whose first coordinates are given
  /// and whose others are 0. They may be of any integer type, and vectors.
  Expr offsetOf(llvm::ArrayRef<Expr> coordinates) const;
  /// The offset of the matrix that serves one row of a product's result, given
  /// that result's sizes but the last. Batches broadcast and group.
  Expr matrixOffset(llvm::ArrayRef<Expr> rowCounts,
                    llvm::ArrayRef<Expr> row) const;
  Expr rows() const { return atRows(sizes); }
  Expr rowStride() const { return atRows(strides); }
  /// The allocation as a memref of one dimension, which such offsets index.
  mlir::Value flat() const;

  mlir::Type elementType;
  mlir::Value base;
  Expr offset;
  Exprs sizes, strides;
};

/// As an index. A coordinate has no sign to extend, which makes a GPU's 64-bit
/// products cheaper.
Expr widenCoordinate(Expr coordinate);

/// A view of `buffer` whose dimension i is dimension `layout[i]`.
mlir::Value applyLayout(Builder &b, mlir::Value buffer,
                        std::optional<llvm::ArrayRef<int64_t>> layout);

} // namespace attn

#endif // ATTN_EMIT_STRIDED_H
