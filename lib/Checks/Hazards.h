// The ways in which data can be wrong, and whether that reaches a result.

#ifndef ATTN_CHECKS_HAZARDS_H
#define ATTN_CHECKS_HAZARDS_H

#include "dialect/AttnDialect.h"
#include "dialect/Marks.h"
#include "lib/Emit/Expr.h"

namespace attn {

/// A condition under which the call fails, as scalar code.
struct Hazard {
  /// What is meaningless if `isBad`.
  mlir::Value spoiled;
  Expr isBad;
  /// As attn.require takes them.
  std::string message;
  Exprs values;
  bool isReal = false;

  void require(Builder &b, Expr condition, llvm::ArrayRef<Expr> quoted) const;
};

using Hazards = llvm::SmallVector<Hazard, 0>;

/// What a message calls a value: an argument's name, if it is one.
std::string describe(mlir::Value value);

/// The dimension that a size first comes from: an argument's, if there is one.
Extent traceBack(Extent extent);

/// " from 'name'", for the argument that `value` comes from, or nothing.
std::string describeOrigin(mlir::Value value);

/// Whether `op` reads at an index or divides, and is to be checked.
bool hasHazards(mlir::Operation *op);

/// An index that `op` takes from `origin`, for a dimension of `size` elements.
Hazard checkIndex(mlir::Operation *op, llvm::StringRef noun, Expr index,
                  mlir::Value origin, Extent dimension, Expr size);
Hazard checkDivisor(mlir::Operation *op, Expr divisor);
/// `element` is `gamma`, or one of its elements.
Hazard checkGamma(mlir::Operation *op, mlir::Value gamma, Expr element);

/// Of dropout.
Hazard checkRate(mlir::Operation *op, Expr rate);

/// Gives a number to a division or a shift that would trap or be undefined.
void makeTotal(mlir::Operation *op);

/// Upstream folds a cast from an index and one back, even if the first wraps. A
/// cast that may wrap is made to go through an i64.
void keepWrapping(mlir::Operation *op);

/// Follows spoiled values through the scalar ops of one block. They stop in the
/// arm that a select does not choose, and beside what decides an and or an or.
class Spread {
public:
  /// No op stops a value on a condition that `isOpaque`.
  Spread(Builder &b, mlir::Block &block, llvm::ArrayRef<Hazard> hazards,
         std::function<bool(mlir::Value)> isOpaque = nullptr);

  /// Whether `hazard` is bad and spoils `value`. Null stands for any hazard.
  Expr reaches(const Hazard *hazard, mlir::Value value);

private:
  Expr findInOperands(const Hazard *hazard, mlir::Operation *op);
  Expr lets(mlir::Operation *op, unsigned operand);

  Builder &b;
  mlir::Block &block;
  llvm::ArrayRef<Hazard> hazards;
  std::function<bool(mlir::Value)> isOpaque;
  Expr never;
  llvm::DenseMap<std::pair<const Hazard *, mlir::Value>, Expr> known;
};

/// Whether `op`, on scalars or on tensors, may stop a spoiled operand.
bool isSelective(mlir::Operation *op);

} // namespace attn

#endif // ATTN_CHECKS_HAZARDS_H
