// The shapes of the register tiles in the `lanes` key loop.

#ifndef ATTN_BACKEND_CPU_ATTENTION_BLOCKING_H
#define ATTN_BACKEND_CPU_ATTENTION_BLOCKING_H

#include "lib/Backend/CPU/Attention/Task.h"

namespace attn::cpu {

/// Consecutive register tiles of one shape.
struct ColumnRun {
  Expr begin, end;
  int64_t columns;
};

/// The shape of a register tile: keys or columns of V, by groups.
struct Blocking {
  /// The widest that fits the registers.
  static Blocking fit(const MicroKernel &kernel, const Simd &simd,
                      CpuScheduleAttr schedule);
  /// The widest panel that fits the registers and divides a whole query tile.
  static Blocking wide(const Task &task);
  /// For the groups left over in a ragged query tile.
  static Blocking narrow(const Task &task);

  /// Covers `width` columns with tiles; the last may reach past them.
  llvm::SmallVector<ColumnRun, 2> cover(Expr width) const;

  int64_t rows, groups;
  /// Any tile's rows are a multiple of this.
  int64_t stepRows;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_BLOCKING_H
