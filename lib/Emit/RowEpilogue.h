// Inlines the epilogue of an attention or of a retention.
//
// An attn.normalize cuts the region in two. A back end runs the first part on
// every element of a row, normalises the row, and then runs the second.

#ifndef ATTN_EMIT_ROWEPILOGUE_H
#define ATTN_EMIT_ROWEPILOGUE_H

#include "lib/Emit/Regions.h"

namespace attn {

class RowEpilogue {
public:
  RowEpilogue(mlir::Region &region, mlir::ValueRange captures);

  /// Null if there is none.
  NormalizeOp getNorm() const { return norm; }
  /// Whether the parts change anything. Without a norm, all is in the second.
  bool hasFirstPart() const;
  bool hasSecondPart() const;

  /// `row` holds the batch coordinates and the query. The element and the
  /// column may be vectors.
  Expr inlineFirstPart(Expr element, llvm::ArrayRef<Expr> row, Expr column,
                       TableReader reader = readTable) const;
  Expr inlineSecondPart(Expr element, llvm::ArrayRef<Expr> row, Expr column,
                        TableReader reader = readTable) const;

  /// The norm makes `(x - mean) * factor` of each element of a group.
  struct Moments {
    Expr mean, factor;
  };
  /// `meanOf` averages a function of the elements over the group.
  Moments measure(
      Builder &b,
      llvm::function_ref<Expr(llvm::function_ref<Expr(Expr)>)> meanOf) const;

private:
  mlir::Value secondInput() const;
  Expr inlinePart(mlir::Value from, mlir::Value to, Expr element,
                  llvm::ArrayRef<Expr> row, Expr column,
                  TableReader reader) const;

  mlir::Region &region;
  llvm::SmallVector<mlir::Value> captures;
  mutable NormalizeOp norm;
};

} // namespace attn

#endif // ATTN_EMIT_ROWEPILOGUE_H
