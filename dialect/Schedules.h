// Schedules as people write them, for any back end: fields such as
// "key_loop=mma,query_tile=64".

#ifndef ATTN_DIALECT_SCHEDULES_H
#define ATTN_DIALECT_SCHEDULES_H

#include "dialect/AttnDialect.h"
#include "llvm/Support/Error.h"

namespace attn {

/// Marks an attn.product, which has no schedule, for which `fp8` is set.
constexpr llvm::StringLiteral kFp8Attr = "attn.fp8";

/// Whether some schedule takes `field`, which is one "name=value".
llvm::Error checkScheduleField(llvm::StringRef field);

/// Whether `fields`, with commas between them, set `fp8`.
bool setsFp8(llvm::StringRef fields);

/// `schedule` with other values for `fields`, or null after an error at `loc`.
ScheduleAttr overrideSchedule(ScheduleAttr schedule,
                              llvm::ArrayRef<llvm::StringRef> fields,
                              mlir::Location loc);

/// The fields that are set, as in "key_loop = mma, query_tile = 64".
std::string spellSchedule(ScheduleAttr schedule);

} // namespace attn

#endif // ATTN_DIALECT_SCHEDULES_H
