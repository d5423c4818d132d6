// Elementary functions as vector arithmetic. Left to LLVM, each would be one
// library call for every lane.

#ifndef ATTN_BACKEND_CPU_FUNCTIONS_H
#define ATTN_BACKEND_CPU_FUNCTIONS_H

#include "lib/Backend/CPU/Simd.h"
#include "lib/Emit/Expr.h"
#include "lib/Emit/Scope.h"

namespace attn::cpu {

/// 2^x for x ≤ 0, exactly 1 at 0, and NaN for NaN. Results too small to matter
/// beside 1 are 0, which keeps denormals out of the products. `roundedTo` is
/// the type that the result is going to be used in.
Expr exp2OfNegative(Expr x, mlir::Type roundedTo);

/// 2^(unit · (x − shift)), likewise 0 where it is very small. `unit` is a power
/// of two, and `unit · shift` a whole number less than 2^22 from 0. Even ones
/// change only the result's exponent.
Expr exp2Shifted(Expr x, Expr shift, double unit);

/// The same without a shift, where the result is known to be a normal number.
Expr exp2InRange(Expr x, double unit);

/// Expands the ops in `scope` that the CPU has no vector instruction for.
mlir::LogicalResult expandFunctions(const Scope &scope, const Simd &simd);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_FUNCTIONS_H
