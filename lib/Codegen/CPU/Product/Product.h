// The CPU kernel of attn.product.

#ifndef ATTN_CODEGEN_CPU_PRODUCT_PRODUCT_H
#define ATTN_CODEGEN_CPU_PRODUCT_PRODUCT_H

#include "lib/Codegen/CPU/Simd.h"
#include "lib/Codegen/Common/Expr.h"

namespace attn::cpu {

/// Emits the parallel loop of a product on buffers, planned for `threads`.
void emitProduct(ProductOp op, const Simd &simd, Expr threads);

/// Whether attn-pack-weights can lay `weights` out at compile time.
bool isPackable(mlir::Value weights);

} // namespace attn::cpu

#endif // ATTN_CODEGEN_CPU_PRODUCT_PRODUCT_H
