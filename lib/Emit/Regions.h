// Inlines the regions of fused ops. This is the only place where a back end
// meets a mask or a bias, which is why a new variant needs no back-end code.

#ifndef ATTN_EMIT_REGIONS_H
#define ATTN_EMIT_REGIONS_H

#include "dialect/AttnDialect.h"
#include "dialect/ProductOps.h"
#include "lib/Emit/Expr.h"
#include "mlir/IR/IRMapping.h"

namespace attn {

/// The keys of one step of the key loop.
struct KeyTile {
  /// i32
  Expr begin, end;
  /// i1: every row sees every key in [begin, end).
  Expr unmasked;

  Carried carried() { return {begin, end, unmasked}; }
};

/// `tiles` is the region that maps a step to its keys, or to its queries.
KeyTile inlineTile(mlir::Region &tiles, Expr step);
inline KeyTile inlineKeys(PartialOp op, Expr step) {
  return inlineTile(op.getKeys(), step);
}

/// Emits an attn.read of the memref `table`. The indices are not clamped yet.
using TableReader = llvm::function_ref<Expr(ReadOp read, Expr table,
                                            llvm::ArrayRef<Expr> indices)>;

/// A TableReader that loads one element, or gathers if an index is a vector.
/// Booleans are bytes in memory.
Expr readTable(ReadOp read, Expr table, llvm::ArrayRef<Expr> indices);

/// Clones one scalar op, on vectors if an operand is one.
void inlineOp(Builder &b, mlir::Operation &op, mlir::IRMapping &mapping,
              TableReader reader);

/// Clones the ops of `region` that `value` needs, back to those in `values`.
Expr inlineValue(Builder &b, mlir::Region &region, mlir::Value value,
                 mlir::IRMapping &values, TableReader reader);

/// The same for all that `region` yields.
Exprs inlineResults(Builder &b, mlir::Region &region, mlir::IRMapping &values,
                    TableReader reader);

/// Maps the arguments of `region`. Without `leading`, those stay unmapped.
void bindRegion(mlir::IRMapping &values, mlir::Region &region,
                llvm::ArrayRef<Expr> leading, llvm::ArrayRef<Expr> row,
                Expr key, mlir::ValueRange captures);

// `row` holds the batch coordinates and the query. Any of the arguments may be
// a vector: an op is widened where one of its operands is, and the rest stay
// scalar, so a result may be either. `known` holds the values of the region
// that the caller has computed in another way.

/// What the score region yields.
struct Score {
  Expr value;
  /// What the op's `reduction` takes of this key, if it has one.
  std::optional<Expr> term;

  Carried carried() { return term ? Carried(value, *term) : Carried(value); }
};

/// Takes the product of Q and K times `scale`, for each segment.
Score inlineScore(PartialOp op, llvm::ArrayRef<Expr> products,
                  llvm::ArrayRef<Expr> row, Expr key,
                  TableReader reader = readTable, mlir::IRMapping known = {});

/// Whether the key is visible.
Expr inlineMask(PartialOp op, llvm::ArrayRef<Expr> row, Expr key,
                TableReader reader = readTable, mlir::IRMapping known = {});

/// What multiplies V, given the softmax's weight.
Expr inlineWeight(PartialOp op, Expr weight, llvm::ArrayRef<Expr> row, Expr key,
                  TableReader reader = readTable, mlir::IRMapping known = {});

/// A value of one of those regions that depends on no score. `known` gains what
/// is computed on the way.
Expr inlineTerm(PartialOp op, mlir::Value term, llvm::ArrayRef<Expr> row,
                Expr key, mlir::IRMapping &known);

/// Whether every weight is 0, so that V need not be read. Canonicalisation
/// makes it so where only the statistic is used.
bool weighsNothing(PartialOp op);

/// The arithmetic of a `reduction`.
struct Reducer {
  double identity() const { return kind == RowReduction::Sum ? 0 : -INFINITY; }
  Expr operator()(Expr lhs, Expr rhs) const;

  RowReduction kind;
};

/// What a product stores, given the sum at `row` and `column`, before rotation.
Expr inlineEpilogue(ProductOp op, unsigned output, Expr sum,
                    llvm::ArrayRef<Expr> row, Expr column,
                    TableReader reader = readTable);

/// γ^age, from the `decay` region of attn.linear_attention or attn.chunks.
Expr inlineDecay(mlir::Region &decay, mlir::ValueRange captures,
                 llvm::ArrayRef<Expr> batch, Expr age,
                 TableReader reader = readTable);

} // namespace attn

#endif // ATTN_EMIT_REGIONS_H
