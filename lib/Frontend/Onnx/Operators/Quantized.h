// What operators on quantised tensors share.

#ifndef ATTN_FRONTEND_ONNX_OPERATORS_QUANTIZED_H
#define ATTN_FRONTEND_ONNX_OPERATORS_QUANTIZED_H

#include "lib/Frontend/Onnx/Node.h"

namespace attn::import {

/// It stands for `(numbers − zero) · scale`. `zero` may have no value.
struct Quantized {
  Tensor numbers, scale, zero;
};

/// The inputs at these positions.
Quantized getQuantized(const Node &node, size_t numbers, size_t scale,
                       size_t zero);

/// With one scale, one for each position along `axis`, or one for each `block`
/// of them.
Tensor dequantize(Emitter &emit, const Quantized &tensor, mlir::Type element,
                  int64_t axis = 0, int64_t block = 0);

/// The product of two matrices of bytes, summed exactly and then scaled. `bias`
/// may have no value.
Tensor multiplyQuantized(Emitter &emit, const Quantized &lhs,
                         const Quantized &rhs, const Tensor &bias);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_OPERATORS_QUANTIZED_H
