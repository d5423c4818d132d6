// The tasks of the linalg ops that did not fuse: runs of neighbouring elements.

#ifndef ATTN_BACKEND_CPU_LOOPS_RUNTASKS_H
#define ATTN_BACKEND_CPU_LOOPS_RUNTASKS_H

#include "lib/Backend/CPU/Simd.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn::cpu {

/// With a `simd`, tasks use vectors, and take each row through several ops.
void replaceWithRunTasks(mlir::func::FuncOp function, std::optional<Simd> simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_LOOPS_RUNTASKS_H
