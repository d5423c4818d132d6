// Operations on one-dimensional vectors that fit a register, and the buffers
// that they are loaded from.

#ifndef ATTN_BACKEND_CPU_VECTORS_H
#define ATTN_BACKEND_CPU_VECTORS_H

#include "lib/Emit/Expr.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <limits>

namespace attn::cpu {

constexpr double hiddenScore = -std::numeric_limits<double>::infinity();

Expr floatVector(Builder &b, int64_t lanes, double number);
/// 0, 1, 2, … as i32.
Expr laneNumbers(Builder &b, int64_t lanes);
Expr broadcast(Expr scalar, int64_t lanes);
Expr laneOf(Expr vector, int64_t lane);
Expr slice(Expr vector, int64_t first, int64_t lanes);
/// Lane i of the result is lane `source(i)`.
Expr permute(Expr vector, llvm::function_ref<int64_t(int64_t)> source);
/// Each even lane changes places with the next.
Expr swapPairs(Expr vector);
Expr reduce(mlir::vector::CombiningKind kind, Expr vector);
Expr roundUp(Expr number, int64_t multiple);

/// An odd number of cache lines, so that a walk down a column uses every set.
Expr pitchFor(Expr words);

/// The same bits as other elements, which may be wider or narrower.
Expr bitcast(Expr vector, mlir::Type element);
/// Integers made wider with zeros.
Expr zeroExtend(Expr integers, mlir::Type element);
/// A vector of i1 as the low bits of an i32.
Expr toBits(Expr flags);
Expr allOf(Expr flags);

/// `best` unless `candidate` is greater. One instruction, unlike `max`.
Expr higher(Expr best, Expr candidate);

/// The highest lane, in every lane.
Expr highestEverywhere(Expr vector);

/// Transposes `size` vectors of `size` lanes in registers. Every row is taken
/// before the first column is put.
void transposeSquare(int64_t size, llvm::function_ref<Expr(int64_t)> takeRow,
                     llvm::function_ref<void(int64_t, Expr)> putColumn);

/// Part of a transposition that adds each pair of lanes in place of keeping
/// both. Runs of `run` lanes of the result come from each vector in turn.
Expr foldLanes(llvm::ArrayRef<Expr> vectors, int64_t run);

/// One vector whose lane i is the sum of `vectors[i]`. Their number is a power
/// of two, and at most that of their lanes.
Expr sumEach(llvm::ArrayRef<Expr> vectors);

/// A memref, accessed by scalars or by vectors along its last dimension.
class Buffer {
public:
  Buffer() = default;
  explicit Buffer(Expr memref) : memref(memref) {}

  /// Uninitialised memory that each worker thread has a copy of. Its shape may
  /// not depend on the task.
  static Buffer scratch(Builder &b, mlir::Type element,
                        llvm::ArrayRef<Term> shape);

  Expr load(llvm::ArrayRef<Term> indices) const;
  Expr load(llvm::ArrayRef<Term> indices, int64_t lanes) const;
  void store(Expr scalarOrVector, llvm::ArrayRef<Term> indices) const;
  /// Asks for a line in the second-level cache. Any index is safe.
  void prefetch(llvm::ArrayRef<Term> indices) const;
  /// The terms as values of type index.
  llvm::SmallVector<mlir::Value> materialize(llvm::ArrayRef<Term> terms) const;

  Expr memref;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_VECTORS_H
