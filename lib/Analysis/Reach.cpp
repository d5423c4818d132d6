#include "lib/Analysis/Reach.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace attn {

SetVector<Operation *> findAbove(Value tensor, OpTest passes, size_t limit) {
  SetVector<Operation *> ops;
  SetVector<Value> tensors;
  tensors.insert(tensor);
  for (size_t i = 0; i < std::min(tensors.size(), limit); ++i)
    if (Operation *op = tensors[i].getDefiningOp();
        op && ops.insert(op) && passes(op))
      for (Value operand : op->getOperands())
        if (isa<TensorType>(operand.getType()))
          tensors.insert(operand);
  return ops;
}

SetVector<Operation *> findBelow(Value tensor, OpTest passes, size_t limit) {
  SetVector<Operation *> ops;
  SmallVector<Value> tensors = {tensor};
  for (size_t i = 0; i < std::min(tensors.size(), limit); ++i)
    for (Operation *op : Value(tensors[i]).getUsers()) {
      if (isa<tensor::ExtractOp>(op) &&
          isa<linalg::LinalgOp, tensor::GenerateOp>(op->getParentOp()))
        op = op->getParentOp();
      if (ops.insert(op) && passes(op))
        llvm::append_range(tensors, op->getResults());
    }
  return ops;
}

} // namespace attn
