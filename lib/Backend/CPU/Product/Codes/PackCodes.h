// Lays constant quantised weights out in slabs, at about their stored size.

#ifndef ATTN_BACKEND_CPU_PRODUCT_CODES_PACKCODES_H
#define ATTN_BACKEND_CPU_PRODUCT_CODES_PACKCODES_H

#include "mlir/IR/BuiltinOps.h"

namespace attn::cpu {

/// A product whose weights differ in format becomes one for each format.
void packCodes(mlir::ModuleOp module);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_CODES_PACKCODES_H
