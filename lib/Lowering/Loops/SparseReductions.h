// linalg spells a scatter and a running sum only as reductions in which every
// element looks at every term, and skips most:
//
//   out[i] = key(k) == i ? f(out[i], k) : out[i]       for all i and k
//   out[i] = k <= i ? out[i] + term(k) : out[i]           or a product
//
// Here each term is visited once, in the same order. The gradient of a scatter
// has a third form, of which only the term that counts is visited:
//
//   out[i] = key(i) == k ? out[i] + term(k) : out[i]

#ifndef ATTN_LOWERING_LOOPS_SPARSEREDUCTIONS_H
#define ATTN_LOWERING_LOOPS_SPARSEREDUCTIONS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {

/// Replaces `op`, which is on buffers, by tasks if it has one of those forms.
/// With `perElement`, a task takes one line of the output, and else several.
void distributeSparseReduction(mlir::linalg::LinalgOp op, bool perElement);

} // namespace attn

#endif // ATTN_LOWERING_LOOPS_SPARSEREDUCTIONS_H
