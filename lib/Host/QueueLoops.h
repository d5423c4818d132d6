// Lets consecutive parallel loops of host code share one parallel region.
#ifndef ATTN_HOST_QUEUELOOPS_H
#define ATTN_HOST_QUEUELOOPS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

/// Gives `host` a runtime::LoopQueue for its scf.forall ops, and runs that
/// queue wherever host code could tell that they have not run yet.
mlir::Value createLoopQueue(mlir::func::FuncOp host);

} // namespace attn

#endif // ATTN_HOST_QUEUELOOPS_H
