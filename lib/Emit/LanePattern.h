// Integers that differ from lane to lane by constants, as indices do along a
// run of consecutive elements. Knowing this turns a gather into one load.

#ifndef ATTN_EMIT_LANEPATTERN_H
#define ATTN_EMIT_LANEPATTERN_H

#include "dialect/Expr.h"

namespace attn {

/// Lane i holds `base + offsets[i]`. No offset is negative.
struct LanePattern {
  /// The same number in `count` lanes.
  static LanePattern uniform(Expr number, int64_t count);
  /// What `op` gives for these operands, if that is a pattern too. The result
  /// of a comparison is one only if all lanes agree.
  static std::optional<LanePattern> apply(mlir::Operation &op,
                                          llvm::ArrayRef<LanePattern> operands);

  int64_t getSpread() const { return *llvm::max_element(offsets); }
  int64_t getLeast() const { return *llvm::min_element(offsets); }
  bool isUniform() const { return getSpread() == 0; }
  bool isWithin(int64_t lowest, int64_t highest) const;
  /// A vector, or a scalar if it is uniform.
  Expr materialize() const;

  Expr base;
  llvm::SmallVector<int64_t> offsets;
  /// `base` is a multiple of this. Only 0 is a multiple of 0.
  int64_t multiple = 1;
  /// The least and the greatest `base`.
  std::optional<std::pair<int64_t, int64_t>> range;
};

} // namespace attn

#endif // ATTN_EMIT_LANEPATTERN_H
