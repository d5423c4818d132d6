// Writes an attn.require for a constraint on sizes that types leave open.

#ifndef ATTN_DIALECT_SIZECHECKS_H
#define ATTN_DIALECT_SIZECHECKS_H

#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"

namespace attn {

/// Emits the checks of one op in front of it.
class SizeChecks {
public:
  /// `describe` gives what a message calls an extent.
  SizeChecks(mlir::Operation *op, std::string (*describe)(Extent))
      : op(op), b(op->getLoc(), op), describe(describe) {}

  /// Each `{}` in the message stands for the next of `values`.
  void require(Expr condition, const llvm::Twine &message,
               llvm::ArrayRef<Expr> values);
  /// The size of `extent` and `number` pass `test`. `why` ends the message.
  void requireOf(Extent extent, int64_t number, const llvm::Twine &why,
                 llvm::function_ref<Expr(Expr, Expr)> test);
  void requireEqual(Extent lhs, Extent rhs);
  void requireDivides(Extent part, Extent whole);
  /// A clamped index needs an element to be clamped to.
  void requireElements(Extent table, Expr unused);
  void requirePages(Extent pages, mlir::Value table, Expr tokens);
  /// A result's type may be more precise than the operands'.
  void requireDeclared(Extent result, Expr size);
  /// For a number that is to be a size.
  void requireSize(Expr size);

  Expr isEmpty(mlir::Value tensor);
  static Expr isWithin(Expr value, Term lowest, Term highest);

  mlir::Operation *op;
  Builder b;
  std::string (*describe)(Extent);
};

} // namespace attn

#endif // ATTN_DIALECT_SIZECHECKS_H
