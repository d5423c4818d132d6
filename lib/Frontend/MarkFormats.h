#ifndef ATTN_FRONTEND_MARKFORMATS_H
#define ATTN_FRONTEND_MARKFORMATS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

/// Gives `attn.format` to each argument and result whose bytes an attn.quantize
/// writes or an attn.dequantize reads, perhaps through caches, pages and views.
void markFormats(mlir::func::FuncOp function);

} // namespace attn

#endif // ATTN_FRONTEND_MARKFORMATS_H
