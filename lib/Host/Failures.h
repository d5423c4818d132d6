// How an attn.require reports: on the host, in a CPU's task, and in a GPU's.
#ifndef ATTN_HOST_FAILURES_H
#define ATTN_HOST_FAILURES_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/CheckRegions.h"

namespace attn {

/// Fetches the status word of a GPU; a module without it has nothing to ask.
constexpr llvm::StringLiteral kDeviceFailure = "attn_rt_device_failure";

/// Replaces each attn.require in `root` by a call of the runtime.
void reportOnHost(mlir::Operation *root);

/// Makes each attn.require in a task write to the device's status word.
mlir::LogicalResult reportFromKernels(mlir::ModuleOp module);

} // namespace attn

#endif // ATTN_HOST_FAILURES_H
