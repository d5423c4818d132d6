#ifndef ATTN_TILING_CHOOSESCHEDULE_H
#define ATTN_TILING_CHOOSESCHEDULE_H

#include "lib/Analysis/RegionValues.h"
#include "lib/Target/Backend.h"

namespace attn {

struct Schedules {
  /// For calls with few queries, and for all others.
  ScheduleAttr decode, prefill;
  /// For tiles of several heads and a share of the keys, where more queries
  /// than `decode` takes still do not fill the machine. Null if they always do.
  ScheduleAttr shares;
  /// A tile of `prefill` takes several heads, if each has few queries.
  bool packsPrefill = false;
};

/// The back end's defaults with `overrides` applied. Fields such as
/// `decode.key_tile=32` are for the decode schedule; the others, and a schedule
/// that the op carries, are for prefill and shares.
mlir::FailureOr<Schedules> chooseSchedules(AttentionOp op,
                                           const Backend &backend,
                                           llvm::StringRef overrides);

/// The same for the backward pass of `op`, with fields such as
/// `backward.key_tile=64`, or `dq.key_tile=64` where keys are streamed. Null
/// after an error.
ScheduleAttr chooseBackwardSchedule(AttentionOp op, const Backend &backend,
                                    llvm::StringRef overrides,
                                    Streamed streamed = Streamed::Queries,
                                    unsigned sums = 0);

/// Removes and returns the prefix that says which kernel a field is for.
llvm::StringRef takeKernelPrefix(llvm::StringRef &field);

} // namespace attn

#endif // ATTN_TILING_CHOOSESCHEDULE_H
