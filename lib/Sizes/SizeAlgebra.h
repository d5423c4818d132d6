// What is known of the symbols in sizes: their signs, and the equations between
// them. With it `batch · 48 · tokens / (12 · tokens)` is seen to be `4 ·
// batch`.

#ifndef ATTN_SIZES_SIZEALGEBRA_H
#define ATTN_SIZES_SIZEALGEBRA_H

#include "dialect/Expr.h"
#include "lib/Sizes/Size.h"

namespace attn {

class SizeAlgebra {
public:
  enum class Kind : uint8_t {
    /// A dimension of an input.
    Dimension,
    /// A computed number that is not negative.
    Count,
    /// A computed number of either sign.
    Integer,
  };

  /// A new symbol. They are numbered from 0.
  Size declare(Kind kind);

  /// `size` without the symbols that have been solved for.
  Size resolve(const Size &size);
  /// Takes two sizes as equal from here on, if that is linear in some symbol.
  void equate(const Size &lhs, const Size &rhs);

  bool isNonNegative(const Size &size);
  /// Whether the inputs' dimensions are all its symbols.
  bool isOfDimensions(const Size &size) const;

  /// The result of an arith op on integers that do not wrap around, if it is a
  /// polynomial in `operands` for all their values. A condition is 0 or 1.
  std::optional<Size> evaluate(mlir::Operation *op,
                               llvm::ArrayRef<Size> operands);

private:
  struct Symbol {
    Kind kind;
    std::optional<Size> solution;
  };

  std::optional<Size> compare(mlir::Operation *op, const Size &lhs,
                              const Size &rhs);

  std::vector<Symbol> symbols;
};

/// Computes `size` as an index, given the index of each symbol.
Expr emitSize(Builder &b, const Size &size,
              llvm::function_ref<Expr(unsigned)> valueOf);

} // namespace attn

#endif // ATTN_SIZES_SIZEALGEBRA_H
