#include "dialect/Tensors.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace attn {

Expr sizeOf(Builder &b, Extent extent) {
  if (ShapedType::isStatic(extent.staticSize()))
    return indexConstant(b, extent.staticSize());
  return {b, linalg::createOrFoldDimOp(b, b.getLoc(), extent.tensor,
                                       extent.dimension)};
}

Exprs sizesOf(Builder &b, Value shaped) {
  Exprs sizes;
  for (int64_t i : llvm::seq(cast<ShapedType>(shaped.getType()).getRank()))
    sizes.push_back(sizeOf(b, {shaped, i}));
  return sizes;
}

Value createEmpty(Builder &b, Type type, ArrayRef<Expr> sizes) {
  SmallVector<Value> dynamicSizes;
  for (auto [declared, size] :
       llvm::zip_equal(cast<ShapedType>(type).getShape(), sizes))
    if (ShapedType::isDynamic(declared))
      dynamicSizes.push_back(size);
  return tensor::EmptyOp::create(b, type, dynamicSizes);
}

Value createEmptyLike(Builder &b, Value tensor) {
  return createEmpty(b, tensor.getType(), sizesOf(b, tensor));
}

Type getComputeType(Operation *op) {
  auto isF64 = [](Type type) { return getElementTypeOrSelf(type).isF64(); };
  Builder b(op->getLoc(), op->getContext());
  if (llvm::any_of(op->getOperandTypes(), isF64) ||
      llvm::any_of(op->getResultTypes(), isF64))
    return b.getF64Type();
  return b.getF32Type();
}

} // namespace attn
