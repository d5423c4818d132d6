// What attn-tile asks of a back end: a schedule for a problem.

#ifndef ATTN_TARGET_SCHEDULE_H
#define ATTN_TARGET_SCHEDULE_H

#include "lib/Target/Choices.h"
#include "lib/Target/Target.h"

namespace attn {

/// The facts about one attention that a schedule depends on.
struct Problem {
  mlir::Type elementType;
  /// Either may be ShapedType::kDynamic on the CPU.
  int64_t keyWidth = 0, valueWidth = 0;
  bool hasScore = false, hasMask = false;
  /// The schedule is for calls with few queries.
  bool decode = false;
  /// The highest rank of Q, K and V.
  int64_t rank = 4;
  bool paged = false;
  /// A tile has several heads or pages, or a region reads a matrix.
  bool needsRegisters = false;
};

/// The fields of a ScheduleAttr, to edit.
struct Schedule {
  KeyLoop keyLoop = KeyLoop::Lanes;
  unsigned queryTile = 0, keyTile = 0, cacheMib = 0;
  unsigned registerRows = 0;
  unsigned warps = 0, stages = 0;
  bool tf32 = false, pingPong = false, overlap = false, persistent = false;

  static Schedule from(ScheduleAttr attr);

  /// Null, with an error at `loc`, if the fields do not verify.
  ScheduleAttr toAttr(mlir::Location loc) const;

  /// Sets the fields that text such as "query_tile=64,stages=3" names.
  llvm::Error override(llvm::StringRef text);
};

/// The default schedules. Each back end checks those it is handed.
Schedule chooseCpuSchedule(const Problem &problem, const Target &target);
Schedule chooseGpuSchedule(const Problem &problem, const Chip &chip);

/// A schedule's rivals. A back end may still refuse some.
Choices listCpuChoices(const Schedule &schedule);
Choices listGpuChoices(const Schedule &schedule, bool decode);

/// The choice of one field's value.
std::vector<std::string> choiceOf(llvm::StringRef field, unsigned present,
                                  llvm::ArrayRef<unsigned> values);

} // namespace attn

#endif // ATTN_TARGET_SCHEDULE_H
