// The default schedules for CPUs, and their rivals.

#ifndef ATTN_BACKEND_CPU_SCHEDULES_H
#define ATTN_BACKEND_CPU_SCHEDULES_H

#include "lib/Backend/CPU/Simd.h"
#include "lib/Target/Backend.h"

namespace attn::cpu {

CpuScheduleAttr chooseSchedule(const Problem &problem, const Simd &simd);

Choices listChoices(CpuScheduleAttr schedule, const Simd &simd);

/// Reports it at `loc` if the emitters cannot follow `schedule`.
mlir::LogicalResult checkSchedule(ScheduleAttr schedule, const Simd &simd,
                                  mlir::Location loc);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_SCHEDULES_H
