// The inner loop of every product: a block of sums that stays in registers.

#ifndef ATTN_BACKEND_CPU_REGISTERTILE_H
#define ATTN_BACKEND_CPU_REGISTERTILE_H

#include "lib/Backend/CPU/Vectors.h"

namespace attn::cpu {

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
