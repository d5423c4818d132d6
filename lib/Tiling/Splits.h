// Into how many shares the keys are cut, where tiles of queries alone would
// leave part of the machine idle.

#ifndef ATTN_TILING_SPLITS_H
#define ATTN_TILING_SPLITS_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Expr.h"

namespace attn {

/// It does not depend on the number of threads, so neither does the result.
Expr countCpuSplits(Expr tiles, Expr keys);

/// The number with which the device's last block ends first.
Expr countGpuSplits(Expr tiles, Expr keys, ScheduleAttr schedule);

} // namespace attn

#endif // ATTN_TILING_SPLITS_H
