// Vector access to the rows of Q, K, V and the output, whatever their strides,
// width and element type. All the ragged ends of rows are handled here.

#ifndef ATTN_BACKEND_CPU_MATRICES_H
#define ATTN_BACKEND_CPU_MATRICES_H

#include "lib/Backend/CPU/Simd.h"
#include "lib/Backend/CPU/Vectors.h"
#include "lib/Backend/Shared/Operands.h"

namespace attn::cpu {

/// A row is named by the offset of its first element. A `column` is a multiple
/// of the vector's length, and less than `width`.
class Matrix {
public:
  Matrix(const Strided &operand, const Simd &simd);

  /// `count` elements as integers of their size, and zeros past the row's end.
  Expr loadBits(Expr row, Expr column, int64_t count) const;
  /// One register of elements as f32, and zeros past the row's end.
  Expr load(Expr row, Expr column) const;
  /// Stores those of the f32 `values` that lie before the row's end.
  void store(Expr values, Expr row, Expr column) const;
  void prefetch(Expr row) const;

  /// Emits `body` twice, for a matrix whose rows are known to be contiguous and
  /// for one whose rows are not, so that loops within do not have to ask.
  void branchOnStride(const Carried &carried,
                      llvm::function_ref<void(const Matrix &)> body) const;

  /// Likewise `regular` for contiguous rows that are known to be a multiple of
  /// `count` long, and `other` for the rest.
  void branchOnRegularity(int64_t count,
                          llvm::function_ref<void(const Matrix &)> regular,
                          llvm::function_ref<void(const Matrix &)> other) const;

  /// Visits a row `count` columns at a time, unrolled where that is short.
  void forEachColumn(int64_t count, const Carried &carried,
                     llvm::function_ref<void(Expr column)> body) const;

  /// Whether every row is a whole number of contiguous vectors.
  Expr isRegular() const;
  /// For code that runs only where that is so.
  Matrix assumeRegular() const;

  mlir::Type elementType;
  Expr width;
  Buffer flat;

private:
  /// Whether `count` elements from `column` on are one vector in memory.
  Expr isWhole(Expr column, int64_t count) const;
  /// The elements that exist, read one at a time.
  Expr loadEach(Expr row, Expr column, int64_t count) const;

  Expr stride, contiguous;
  bool hasWholeVectors = false;
  Simd simd;
};

/// Lane i of the result is `memory[offsetOf(i)]`. Scalar loads take any element
/// type, and are no slower than the gather instructions of most CPUs.
Expr gather(const Buffer &memory, int64_t lanes,
            llvm::function_ref<Expr(int64_t)> offsetOf);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_MATRICES_H
