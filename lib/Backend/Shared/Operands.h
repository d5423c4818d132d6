// Where the rows that an attn.partial reads and writes lie in memory.

#ifndef ATTN_BACKEND_SHARED_OPERANDS_H
#define ATTN_BACKEND_SHARED_OPERANDS_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Strided.h"

namespace attn {

/// The offset of a row's cosines in a product's table of rotations.
Expr rotationOffset(const Strided &table, llvm::ArrayRef<Expr> row);

/// The operands of one attn.partial. Coordinates are i32.
class Operands {
public:
  Operands(Builder &b, PartialOp op)
      : Operands(b, op, wrap(b, op.getOrigin())) {}
  /// With other values that equal the op's origin.
  Operands(Builder &b, PartialOp op, llvm::ArrayRef<Expr> first);

  /// The batch coordinates and the query of a row of the tile, or of a vector
  /// of rows. These index `output` and the statistics, and are what regions
  /// take.
  Exprs coordinatesOf(Expr row) const;

  /// The batch coordinates in Q, K or V that go with a row's coordinates.
  Exprs batchIn(const Strided &operand, llvm::ArrayRef<Expr> row) const;
  Expr coordinateIn(const Strided &operand, size_t dimension,
                    llvm::ArrayRef<Expr> row) const;
  /// The number of a key's page in a paged K or V.
  Expr pageOf(const Strided &operand, Expr position) const;

  /// The offset of a row of Q, given that row's coordinates.
  Expr queryOffset(llvm::ArrayRef<Expr> row) const;

  /// The offset of one key's row of K or of V, in its page if they are paged.
  Expr keyOffset(Expr position) const;
  Expr valueOffset(Expr position) const;

  /// How many keys, from this one on, are sure to lie one row stride apart.
  Expr evenlySpacedKeys(Expr position) const;

  Strided query, key, value, output;
  /// The coordinates of the tile's first row.
  Exprs origin;
  /// The rows that the tile has: queries times heads.
  Expr rows;

private:
  Expr headOffset(const Strided &operand) const;
  Expr offsetInHead(const Strided &operand, Expr position) const;

  /// Null unless K and V are paged.
  mlir::Value pageTable;
  Expr queries, keyHead, valueHead;
  bool hasHeads;
};

} // namespace attn

#endif // ATTN_BACKEND_SHARED_OPERANDS_H
