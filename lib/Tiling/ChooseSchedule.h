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
/// `decode.key_tile=32` and `shares.stages=3` are for those schedules; the
/// others, and a schedule that the op carries, are for prefill and shares. The
/// entries of a table among them change the defaults themselves.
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

/// What a table's entry for `op` has before its colon.
std::string spellFacts(AttentionOp op, const Target &target);

} // namespace attn

#endif // ATTN_TILING_CHOOSESCHEDULE_H
