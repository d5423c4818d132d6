// LLVM has no floats of one byte. It holds them as integers.

#ifndef ATTN_EMIT_FLOAT8_H
#define ATTN_EMIT_FLOAT8_H

#include "mlir/IR/PatternMatch.h"

namespace attn {

/// Spells conversions of f8E4M3FN and f8E5M2 with integers, and computes other
/// arithmetic on them in f32. A pattern for a chip's own conversions needs a
/// benefit above this one.
void addFloat8Expansions(mlir::RewritePatternSet &patterns);
constexpr int kFloat8Benefit = 3;

} // namespace attn

#endif // ATTN_EMIT_FLOAT8_H
