// The inner loop of every product: a block of sums that stays in registers.

#ifndef ATTN_BACKEND_CPU_REGISTERTILE_H
#define ATTN_BACKEND_CPU_REGISTERTILE_H

#include "lib/Backend/CPU/Vectors.h"

namespace attn::cpu {

/// What the two factors of a product hold in each 32-bit word: one f32, or two
/// bf16 that are neighbours along the sum. Either way a word is typed f32.
class WordFormat {
public:
  explicit WordFormat(bool pairs = false) : pairs(pairs) {}

  int64_t elements() const { return pairs ? 2 : 1; }
  mlir::Type elementType(Builder &b) const {
    return pairs ? b.getBF16Type() : b.getF32Type();
  }
  /// Words from `elements()` vectors of f32.
  Expr pack(llvm::ArrayRef<Expr> vectors) const;
  /// `sum` plus the products of the words' elements.
  Expr multiplyAdd(Expr left, Expr right, Expr sum) const;
  /// `values` with zeros where `weights` has, since 0 times NaN is not 0.
  Expr dropUnweighted(Expr values, Expr weights) const;

private:
  bool pairs;
};

/// `rows` by `columns` vectors of f32, at first zeros.
class RegisterTile {
public:
  using Factor = llvm::function_ref<Expr(int64_t position, Expr step)>;
  using MultiplyAdd = llvm::function_ref<Expr(Expr left, Expr right, Expr sum)>;

  RegisterTile(Builder &b, int64_t rows, int64_t columns, int64_t lanes);

  /// For each step, adds `left(row, step)` times `right(column, step)` to every
  /// sum. Each factor is loaded once, and a scalar is broadcast.
  void accumulate(Term begin, Term end, Term stride, Factor left, Factor right,
                  MultiplyAdd multiplyAdd);

  void forEach(
      llvm::function_ref<void(int64_t row, int64_t column, Expr sum)>) const;

  /// Row by row.
  Exprs sums;

private:
  Builder &b;
  int64_t rows, columns;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_REGISTERTILE_H
