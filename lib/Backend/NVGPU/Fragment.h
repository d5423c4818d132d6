// A thread's part of a warp's f32 matrix.

#ifndef ATTN_BACKEND_NVGPU_FRAGMENT_H
#define ATTN_BACKEND_NVGPU_FRAGMENT_H

#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Backend/Shared/Normalizer.h"

namespace attn::nvgpu {

class Fragment final : public ScoreTile {
public:
  /// Zeros. The sizes are those of the warp's whole matrix.
  Fragment(Builder &b, int rows, int columns);

  /// An element of the thread's own matrix.
  Expr &at(int row, int column) {
    return registers[layout.registerOf(row, column)];
  }
  /// The four registers of one block of 16 × 8.
  llvm::MutableArrayRef<Expr> block(int row, int column) {
    return {&at(2 * row, 2 * column), 4};
  }

  /// Replaces each element by `function(element, row, column)`.
  void map(llvm::function_ref<Expr(Expr, int row, int column)> function);
  void scaleRows(const Rows &factors);
  /// The same, unless all of the warp's factors are 1. The branch also keeps
  /// ptxas from mixing this with the next product, which makes it spill.
  void rescaleRows(const Rows &factors);
  /// Whether the sum of the thread's part of a row is.
  Expr isFinite(int row);

  /// The matrix rounded to a 16-bit type, as A operands: four registers for
  /// each block of 16 × 16.
  Exprs pack(mlir::Type type) const;

  Rows maxOfRows(const Rows &floor) override;
  /// Each lane keeps the sum of its own columns; see `sumAcrossLanes`.
  Rows weighAndSum(const Rows &sums,
                   llvm::function_ref<Expr(Expr, size_t)> weigh) override;
  static Expr sumAcrossLanes(Expr part);
  /// Combines the parts of the four lanes that share a row.
  static Expr reduceLanes(Expr part,
                          llvm::function_ref<Expr(Expr, Expr)> combine);

  Carried carried() { return {registers}; }

  FragmentLayout layout;
  Exprs registers;

private:
  Expr reduceRow(int row, Expr start, Expr (*combine)(Term, Term));
};

/// The thread's rows, of the `count` that its warp has from `first` on.
Exprs rowsOfThread(Expr first, int count, Expr lane);

/// f16 has little range. This divides each row of `matrices` by its level: a
/// power of two that brings the row's largest element so far near the top of
/// that range. Returns the factors for what was summed under the old levels.
Rows fitHalfPrecision(llvm::MutableArrayRef<Fragment> matrices, Rows &levels);
constexpr double lowestLevel = 0x1p-120;

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_FRAGMENT_H
