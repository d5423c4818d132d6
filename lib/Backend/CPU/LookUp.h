// Tables of floats in a register.

#ifndef ATTN_BACKEND_CPU_LOOKUP_H
#define ATTN_BACKEND_CPU_LOOKUP_H

#include "lib/Backend/CPU/Simd.h"
#include "lib/Emit/LoadCode.h"

namespace attn::cpu {

/// Null unless the code for `op` can do it in one instruction.
LookUp chooseLookUp(mlir::Operation *op, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_LOOKUP_H
