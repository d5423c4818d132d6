// Arithmetic for emitters, so that they read like the code that they emit:
// `i * 4 + j` builds two ops.

#ifndef ATTN_DIALECT_EXPR_H
#define ATTN_DIALECT_EXPR_H

#include "mlir/IR/ImplicitLocOpBuilder.h"

#include <concepts>
#include <variant>

namespace attn {

using Builder = mlir::ImplicitLocOpBuilder;

/// An SSA value, and the builder that operators on it emit into. It may be an
/// integer, an index, a float, or a vector of those. Integers are signed.
class Expr {
public:
  Expr() = default;
  Expr(Builder &builder, mlir::Value value) : emitter(&builder), ssa(value) {}

  operator mlir::Value() const { return ssa; }
  mlir::Value value() const { return ssa; }
  mlir::Type type() const { return ssa.getType(); }
  Builder &builder() const { return *emitter; }

  /// The value, if it is a known integer.
  std::optional<int64_t> asConstant() const;
  /// A constant of this value's type.
  Expr like(double number) const;
  /// Converted to another element type. An i1 becomes 0 or 1.
  Expr to(mlir::Type elementType) const;
  Expr toIndex() const { return to(emitter->getIndexType()); }
  Expr toI32() const { return to(emitter->getI32Type()); }
  Expr toI64() const { return to(emitter->getI64Type()); }
  Expr toF32() const { return to(emitter->getF32Type()); }
  /// Broadcast to the shape of `other`, if that is a vector type.
  Expr shapedAs(mlir::Type other) const;

private:
  Builder *emitter = nullptr;
  mlir::Value ssa;
};

using Exprs = llvm::SmallVector<Expr, 4>;

/// An operand: an Expr, or a number that takes the other operand's type.
class Term {
public:
  Term(Expr expr) : term(expr) {}
  Term(std::integral auto number) : term(static_cast<int64_t>(number)) {}
  Term(std::floating_point auto number) : term(static_cast<double>(number)) {}

  const Expr *expr() const { return std::get_if<Expr>(&term); }
  Expr materialize(Builder &b, mlir::Type type) const;

private:
  std::variant<Expr, int64_t, double> term;
};

Expr constant(Builder &b, mlir::Type type, Term number);
Expr indexConstant(Builder &b, int64_t number);
Expr i32Constant(Builder &b, int64_t number);
Expr f32Constant(Builder &b, double number);
Exprs wrap(Builder &b, mlir::ValueRange values);
llvm::SmallVector<mlir::Value> unwrap(llvm::ArrayRef<Expr> exprs);

// Constants fold, and a scalar beside a vector is broadcast. Integer division,
// remainder and `>>` are for operands that are not negative.
Expr operator+(Term lhs, Term rhs);
Expr operator-(Term lhs, Term rhs);
Expr operator*(Term lhs, Term rhs);
Expr operator/(Term lhs, Term rhs);
Expr operator%(Term lhs, Term rhs);
Expr operator&(Term lhs, Term rhs);
Expr operator|(Term lhs, Term rhs);
Expr operator^(Term lhs, Term rhs);
Expr operator<<(Term lhs, Term rhs);
Expr operator>>(Term lhs, Term rhs);
Expr operator<(Term lhs, Term rhs);
Expr operator<=(Term lhs, Term rhs);
Expr operator>(Term lhs, Term rhs);
Expr operator>=(Term lhs, Term rhs);
Expr operator-(Expr operand);
Expr operator!(Expr operand);
Expr equal(Term lhs, Term rhs);
/// True if either side is NaN.
Expr notEqual(Term lhs, Term rhs);
/// For floats, minnum and maxnum.
Expr min(Term lhs, Term rhs);
Expr max(Term lhs, Term rhs);
Expr clamp(Term operand, Term lowest, Term highest);
Expr ceilDiv(Term lhs, Term rhs);
/// a · b + c, rounded once.
Expr fma(Term a, Term b, Term c);
Expr select(Expr condition, Term ifTrue, Term ifFalse);
/// Emits math.exp2, which each back end expands in its own way.
Expr exp2(Expr operand);

} // namespace attn

#endif // ATTN_DIALECT_EXPR_H
