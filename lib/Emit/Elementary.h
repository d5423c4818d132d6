// Elementary functions as plain arithmetic, on scalars or vectors. Each is
// right for every argument: subnormals, infinities, signed zeros and NaN
// included. docs/cpu.md states their errors.

#ifndef ATTN_EMIT_ELEMENTARY_H
#define ATTN_EMIT_ELEMENTARY_H

#include "lib/Emit/Expr.h"
#include "mlir/IR/PatternMatch.h"

namespace attn {

/// The polynomial at `x`. Its highest power comes first.
Expr evaluate(llvm::ArrayRef<double> polynomial, Expr x);

/// Adds patterns for the math ops whose name, such as "exp", `isWanted`. Some
/// write further math ops. Exponentials, logarithms, sinh and cosh take any
/// float, and the others any but f64.
void addElementaryFunctions(mlir::RewritePatternSet &patterns,
                            llvm::function_ref<bool(llvm::StringRef)> isWanted);

} // namespace attn

#endif // ATTN_EMIT_ELEMENTARY_H
