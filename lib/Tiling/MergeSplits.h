#ifndef ATTN_TILING_MERGESPLITS_H
#define ATTN_TILING_MERGESPLITS_H

#include "lib/Emit/Expr.h"

namespace attn {

/// What attn.partial wrote for each split of the keys, which is the leading
/// dimension.
struct SplitResults {
  mlir::Value output, rowMax, rowSum;
};

/// The results for all keys. `rowMax` and `logSumExp` may be null.
struct MergedResults {
  mlir::Value output, rowMax, logSumExp;
};

/// Averages the splits' outputs, each weighted by its sum of exponentials.
///
/// With `byRows`, which needs `to.rowMax`, a first loop adds up each row in the
/// first split's place. Otherwise each element computes the weights again:
/// where tasks are light, that costs less than another loop.
void mergeSplits(Expr splits, const SplitResults &from, const MergedResults &to,
                 bool byRows);

} // namespace attn

#endif // ATTN_TILING_MERGESPLITS_H
