// Products on Intel's matrix unit.

#ifndef ATTN_BACKEND_CPU_MICROKERNEL_AMX_H
#define ATTN_BACKEND_CPU_MICROKERNEL_AMX_H

#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"

namespace attn::cpu {

/// Every tile has this many rows of this many words, so one configuration
/// serves a whole task.
constexpr int64_t tileSide = 16;

/// Two by two tiles of sums and their factors fill the eight registers.
constexpr int64_t tilesAcrossBlock = 2;

void multiplyTiles(const BlockProduct &product, mlir::Type element,
                   LocateSums sums, Expr adds);

/// Emits host code that asks the system for tiles of `element`, and `emit`
/// twice: for when it grants them, and for when not. LLVM configures the tiles
/// on entry to a function, so the two cannot share a task.
void branchOnTiles(Builder &b, const Simd &simd, mlir::Type element,
                   llvm::function_ref<void(const Simd &)> emit);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_MICROKERNEL_AMX_H
