// Finds the formula behind a tensor of indices.

#ifndef ATTN_FRONTEND_ONNX_INDEXFORMULA_H
#define ATTN_FRONTEND_ONNX_INDEXFORMULA_H

#include "lib/Frontend/Onnx/Symbols.h"

namespace attn::import {

/// The element of `tensor` at `point`, whose coordinates may be symbols of the
/// caller's own. It is known if the tensor is made of ranges and sizes.
std::optional<Size> findFormula(Symbols &symbols, mlir::Value tensor,
                                llvm::ArrayRef<Size> point);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_INDEXFORMULA_H
