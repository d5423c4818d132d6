// What both key loops know about the attn.partial that they lower.

#ifndef ATTN_BACKEND_CPU_ATTENTION_TASK_H
#define ATTN_BACKEND_CPU_ATTENTION_TASK_H

#include "lib/Backend/CPU/Matrices.h"
#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"
#include "lib/Backend/Shared/Normalizer.h"
#include "lib/Emit/RowEpilogue.h"

namespace attn::cpu {

/// One step of the key loop. A key's `slot` is its place within the tile.
struct Keys {
  /// The key in a slot; the last key fills any slots past the end.
  Expr at(Expr slot) const { return begin + min(slot, count - 1).toI32(); }

  /// i32
  Expr begin;
  /// index
  Expr count;
  /// i1: the mask has to run.
  Expr masked;
};

struct Step {
  Keys keys;
  /// The tile after this one; on the last step, this one again.
  Keys next;
  /// index
  Expr number;
  /// i1
  Expr isFirst, isLast;
};

/// The channels of Q and K that one product covers, as indices.
struct Segment {
  Expr begin, end;
};

struct Task {
  Task(Builder &b, PartialOp op, const Simd &simd);

  /// The keys of a step; those of the last step for any later one.
  Keys keysAt(Expr step) const;
  void forEachStep(llvm::function_ref<void(const Step &)> body) const;

  /// The coordinates of a row or a vector of rows. The last row fills any
  /// places past the end, so that padding needs no mask.
  Exprs coordinatesOf(Expr row) const;

  /// The offsets of rows in `query` and `output`.
  Expr queryRow(Expr row) const;
  Expr outputRow(Expr row) const;

  /// Writes a row's scalar state, if the op asks for statistics.
  void storeStatistics(Expr row, Expr level, Expr total) const;

  Builder &b;
  mutable PartialOp op;
  Simd simd;
  CpuScheduleAttr schedule;
  Operands operands;
  Matrix query, key, value, output;
  /// index
  Expr rows;
  llvm::SmallVector<Segment> segments;
  bool hasScore, hasMask, hasWeight, readsValues;
  /// V is K's first columns, and a whole number of vectors, so that whatever
  /// holds a tile of K holds V's too.
  bool hasValueInKey;
  MicroKernel kernel;
  /// The products take two 16-bit elements at a time.
  bool usesPairs;
  /// The softmax is that of Shifts.h. A score region's results may be too large
  /// to be scaled before they are shifted, a weight region may take them out of
  /// range, and weights that are rounded to 16 bits do better if the greatest
  /// is exactly 1.
  bool hasWholeShifts;
  /// What products of Q and K are multiplied by. If they go straight into a
  /// softmax, it takes them to that softmax's units.
  double scale;
  std::unique_ptr<const Normalizer> normalizer;
  RowEpilogue epilogue;

private:
  void locateRows() const;

  /// [row]
  Buffer queryRows, outputRows;
};

/// What multiplies in the op's key loop.
MicroKernel chooseKernel(PartialOp op, const Simd &simd);

// The two key loops.
void emitLanesLoop(const Task &task);
void emitDotsLoop(const Task &task);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_TASK_H
