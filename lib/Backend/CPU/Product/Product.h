// The CPU kernel of attn.product.

#ifndef ATTN_BACKEND_CPU_PRODUCT_PRODUCT_H
#define ATTN_BACKEND_CPU_PRODUCT_PRODUCT_H

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Simd.h"
#include "lib/Emit/Expr.h"

namespace attn::cpu {

/// Emits the parallel loop of a product on buffers, planned for `threads`.
void emitProduct(ProductOp op, const Simd &simd, Expr threads);

/// Whether attn-pack-weights can lay `weights` out at compile time.
bool isPackable(mlir::Value weights);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_PRODUCT_H
