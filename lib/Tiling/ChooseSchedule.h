#ifndef ATTN_TILING_CHOOSESCHEDULE_H
#define ATTN_TILING_CHOOSESCHEDULE_H

#include "lib/Target/Backend.h"

namespace attn {

/// The back end's default with `overrides` applied, or null after an error.
/// Fields such as `decode.key_tile=32` are for the decode schedule; the others,
/// and a schedule that the op carries, are for prefill.
ScheduleAttr chooseSchedule(AttentionOp op, const Backend &backend,
                            llvm::StringRef overrides, bool decode);

/// For tiles of several heads and a share of the keys. A `prefill` that the
/// user chose serves those too.
ScheduleAttr chooseSharesSchedule(AttentionOp op, const Backend &backend,
                                  ScheduleAttr prefill);

/// Whether a region of `op` reads a table along both queries and keys.
bool readsMatrix(AttentionOp op, mlir::Region &region);

} // namespace attn

#endif // ATTN_TILING_CHOOSESCHEDULE_H
