// How an attn.require reports: on the host, in a CPU's task, and in a GPU's.
#ifndef ATTN_HOST_FAILURES_H
#define ATTN_HOST_FAILURES_H

#include "dialect/AttnDialect.h"

namespace attn {

/// Marks an scf.execute_region that holds a check of data. Unless it has a loop
/// of tasks, it is to become one task.
constexpr llvm::StringLiteral kCheckAttr = "attn.check";
/// On an attn.require: its one value holds the bits of an f64.
constexpr llvm::StringLiteral kRealAttr = "attn.real";

/// Fetches the status word of a GPU; a module without it has nothing to ask.
constexpr llvm::StringLiteral kDeviceFailure = "attn_rt_device_failure";

bool isInCheckRegion(mlir::Operation *op);

/// Replaces each attn.require in `root` by a call of the runtime.
void reportOnHost(mlir::Operation *root);

/// Makes each attn.require in a task write to the device's status word.
mlir::LogicalResult reportFromKernels(mlir::ModuleOp module);

} // namespace attn

#endif // ATTN_HOST_FAILURES_H
