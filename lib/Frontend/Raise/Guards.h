// Other softmaxes give NaN for a row of −inf, where attn.softmax gives zeros.
// That matters to a graph that looks for the NaN.

#ifndef ATTN_FRONTEND_RAISE_GUARDS_H
#define ATTN_FRONTEND_RAISE_GUARDS_H

#include "dialect/AttnDialect.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

/// Whether a test for NaN reads `value`, or what is made of it before the next
/// softmax.
bool isTestedForNaN(mlir::Value value);

/// Makes `op` give `number` in each row that has no softmax: one of −inf alone,
/// or with +inf or NaN. Other rewrites carry this mark along with the op.
void setGuard(SoftmaxOp op, double number);
std::optional<double> getGuard(SoftmaxOp op);

/// Spells the marks out in ops, which must happen before attn-raise ends.
void expandGuards(mlir::func::FuncOp function);

} // namespace attn

#endif // ATTN_FRONTEND_RAISE_GUARDS_H
