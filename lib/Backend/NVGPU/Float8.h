#ifndef ATTN_BACKEND_NVGPU_FLOAT8_H
#define ATTN_BACKEND_NVGPU_FLOAT8_H

#include "mlir/IR/PatternMatch.h"

namespace attn::nvgpu {

/// From this compute capability on, `cvt` converts pairs of fp8.
constexpr unsigned firstWithFloat8 = 89;

/// Replaces arith.extf from fp8 and arith.truncf to it by that instruction.
void addFloat8Instructions(mlir::RewritePatternSet &patterns);

/// For earlier chips: extends the two numbers of a pair in one register.
void addFloat8Pairs(mlir::RewritePatternSet &patterns);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_FLOAT8_H
