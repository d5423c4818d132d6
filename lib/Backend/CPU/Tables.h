// Reads of captured tensors, for regions that run on vectors.

#ifndef ATTN_BACKEND_CPU_TABLES_H
#define ATTN_BACKEND_CPU_TABLES_H

#include "lib/Emit/Regions.h"

namespace attn::cpu {

/// A TableReader for lanes that are consecutive keys, or columns, of one row.
struct KeyLanesReader {
  Expr operator()(ReadOp read, Expr table, llvm::ArrayRef<Expr> indices) const;

  Expr firstKey;
  int64_t lanes;
};

/// A TableReader for lanes that are rows, inside a loop over consecutive keys.
/// A table with a row for each query lies the wrong way for that, so a square
/// of it is loaded and transposed once in every `lanes` turns of the loop.
struct RowLanesReader {
  Expr operator()(ReadOp read, Expr table, llvm::ArrayRef<Expr> indices) const;

  Expr key;
  /// How many keys the loop has visited before this one.
  Expr turn;
  int64_t lanes;
};

/// A TableReader for lanes that are consecutive columns of one row of an
/// output.
struct ColumnLanesReader {
  Expr operator()(ReadOp read, Expr table, llvm::ArrayRef<Expr> indices) const;

  int64_t lanes;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_TABLES_H
