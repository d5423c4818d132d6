// Combines what attn.partial wrote for each share of the keys.

#ifndef ATTN_TILING_MERGESPLITS_H
#define ATTN_TILING_MERGESPLITS_H

#include "lib/Emit/RowEpilogue.h"
#include "lib/Tiling/Grid.h"

namespace attn {

/// Where partials write. With `splits`, each buffer has the split as one more
/// leading dimension.
struct Destination {
  mlir::Value output;
  llvm::SmallVector<mlir::Value, 2> statistics;
  std::optional<Expr> splits;
};

/// For a softmax: weighs each split's output by its sum of exponentials. Each
/// row's highest score goes to `rowMax`, if that is given.
///
/// With `byRows`, which needs `rowMax`, a first loop adds up each row in the
/// first split's place. Otherwise each element computes the weights again: on a
/// GPU that costs less than another launch.
void averageSplits(const Destination &from, const Buffers &to,
                   mlir::Value rowMax, const RowEpilogue &epilogue,
                   bool byRows);

/// For an unnormalized attention.
void addSplits(const Destination &from, const Buffers &to,
               std::optional<RowReduction> reduction,
               const RowEpilogue &epilogue);

} // namespace attn

#endif // ATTN_TILING_MERGESPLITS_H
