// Schedules in files: a `field=value` or an entry of a table to a line, and
// comments after `#`.
#ifndef ATTN_DRIVER_SCHEDULEFILE_H
#define ATTN_DRIVER_SCHEDULEFILE_H

#include "llvm/Support/Error.h"

namespace attn {

/// How the file of a tuned schedule begins.
constexpr llvm::StringLiteral kTunedMark = "# Tuned for ";

/// The fields, between commas, of a schedule that is given as such or as a
/// path.
llvm::Expected<std::string> readSchedule(llvm::StringRef fieldsOrPath);

/// Refuses a table among `fields` that is malformed, or only for other chips.
llvm::Error checkTable(llvm::StringRef fields, llvm::StringRef target);

std::string formatSchedule(llvm::StringRef comment, llvm::StringRef fields);

} // namespace attn

#endif // ATTN_DRIVER_SCHEDULEFILE_H
