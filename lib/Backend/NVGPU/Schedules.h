// The default schedules for NVIDIA chips, and their rivals.

#ifndef ATTN_BACKEND_NVGPU_SCHEDULES_H
#define ATTN_BACKEND_NVGPU_SCHEDULES_H

#include "lib/Target/Backend.h"

namespace attn::nvgpu {

ScheduleAttr chooseSchedule(const Problem &problem, const Chip &chip);

Choices listChoices(ScheduleAttr schedule, bool decode);

/// The number of shares of the keys with which the last block ends first.
Expr countSplits(Expr tiles, Expr keys, ScheduleAttr schedule);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_SCHEDULES_H
