// A short way to write a linalg.generic.

#ifndef ATTN_DIALECT_MAPTENSORS_H
#define ATTN_DIALECT_MAPTENSORS_H

#include "dialect/Expr.h"

namespace attn {

using Loops = llvm::SmallVector<int64_t>;
using Elements = llvm::ArrayRef<Expr>;

/// An operand, and the loops that run along its dimensions. The two line up at
/// the right, and an input's dimension of static size 1 broadcasts.
struct Indexed {
  Indexed(mlir::Value operand, llvm::ArrayRef<int64_t> loops)
      : operand(operand), loops(loops) {}

  mlir::Value operand;
  Loops loops;
};

/// The loops 0 to `rank` − 1 of a tensor's own dimensions.
Loops loopsOf(mlir::Value shaped);

/// An operand whose dimensions are the first loops.
inline Indexed whole(mlir::Value shaped) { return {shaped, loopsOf(shaped)}; }

/// Computes each element of `output` from the elements of `inputs` and, last,
/// its own. A loop that `output` lacks is a reduction. Returns the new tensor,
/// or null for a memref.
mlir::Value mapTensors(Builder &b, llvm::ArrayRef<Indexed> inputs,
                       const Indexed &output,
                       llvm::function_ref<Expr(llvm::ArrayRef<Expr>)> body);

/// A tensor full of `number`, with the dimensions of `model` along `loops`.
Indexed fillAlong(Builder &b, mlir::Value model, llvm::ArrayRef<int64_t> loops,
                  mlir::Type element, double number);

/// The output of a map from `input` to `result`. Reusing the input lets a chain
/// that ends in returned weights run in the result's own buffer.
Indexed destinationFor(Builder &b, mlir::Value result, mlir::Value input);

/// Within a body, the position of a loop.
Expr loopIndex(Builder &b, int64_t loop);

/// An element of a memref that has at least one dimension.
Expr load(mlir::Value buffer, llvm::ArrayRef<Expr> indices);
void store(Expr element, mlir::Value buffer, llvm::ArrayRef<Expr> indices);
Expr extract(Builder &b, mlir::Value tensor, llvm::ArrayRef<Expr> indices);

Expr exp(Expr operand);
Expr log(Expr operand);
Expr sqrt(Expr operand);

/// Within the body of a map over `tensor`, the coordinates of its element.
Exprs getPoint(Builder &b, mlir::Value tensor);

} // namespace attn

#endif // ATTN_DIALECT_MAPTENSORS_H
