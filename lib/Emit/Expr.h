// Loops and branches for emitters, whose variables are Exprs.

#ifndef ATTN_EMIT_EXPR_H
#define ATTN_EMIT_EXPR_H

#include "dialect/Expr.h"

namespace attn {

/// The emitter's variables that a loop or a branch assigns to. Inside the body
/// and after it they are rebound to block arguments and results, so that no
/// emitter counts positions in `iter_args`. It takes Exprs, ranges, and structs
/// with a `Carried carried()` method.
class Carried {
public:
  Carried() = default;
  template <typename... Variables>
    requires(sizeof...(Variables) > 1 ||
             !(std::same_as<std::remove_const_t<Variables>, Carried> || ...))
  Carried(Variables &...variables) {
    (add(variables), ...);
  }

  llvm::SmallVector<mlir::Value> values() const;
  void rebind(mlir::ValueRange values) const;

private:
  template <typename Variable>
  void add(Variable &variable) {
    if constexpr (std::same_as<Variable, Expr>)
      slots.push_back(&variable);
    else if constexpr (std::same_as<Variable, const Carried>)
      llvm::append_range(slots, variable.slots);
    else if constexpr (requires { variable.carried(); })
      llvm::append_range(slots, variable.carried().slots);
    else
      for (auto &element : variable)
        add(element);
  }

  llvm::SmallVector<Expr *> slots;
};

/// `for (i = begin; i < end; i += step) body(i)`. The counter has the type of
/// the bounds, index if all are numbers. `body` must assign to the elements of
/// a carried range without reallocating it.
void forLoop(Builder &b, Term begin, Term end, Term step,
             const Carried &carried, llvm::function_ref<void(Expr)> body);

/// `while (condition()) body()`
void whileLoop(Builder &b, const Carried &carried,
               llvm::function_ref<Expr()> condition,
               llvm::function_ref<void()> body);

/// `if (condition) then() else otherwise()`; a known condition emits no branch.
void ifThen(Expr condition, const Carried &carried,
            llvm::function_ref<void()> then,
            llvm::function_ref<void()> otherwise = nullptr);

} // namespace attn

#endif // ATTN_EMIT_EXPR_H
