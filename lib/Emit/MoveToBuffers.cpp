#include "lib/Emit/MoveToBuffers.h"

#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StructuredOpsUtils.h"

using namespace mlir;

DestinationStyleOpInterface attn::rebuildOnBuffers(RewriterBase &rewriter,
                                                   Operation *op,
                                                   ValueRange operands) {
  Operation *rebuilt = cloneWithoutRegions(rewriter, op, TypeRange(), operands);
  for (auto [from, to] :
       llvm::zip_equal(op->getRegions(), rebuilt->getRegions()))
    rewriter.inlineRegionBefore(from, to, to.end());
  return cast<DestinationStyleOpInterface>(rebuilt);
}

Value attn::viewNothing(OpBuilder &b, PlaceholderOp op) {
  RankedTensorType type = op.getType();
  Value element = memref::AllocaOp::create(
      b, op.getLoc(), MemRefType::get({}, type.getElementType()));
  OpFoldResult zero = b.getIndexAttr(0);
  return memref::ReinterpretCastOp::create(
      b, op.getLoc(), element, zero,
      getMixedValues(type.getShape(), op.getSizes(), b),
      SmallVector(type.getRank(), zero));
}

Operation *attn::moveToBuffers(DestinationStyleOpInterface op) {
  if (op->getNumResults() == 0)
    return op;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  SmallVector<Value> operands(op->getOperands());
  for (auto [use, operand] : llvm::zip(op->getOpOperands(), operands)) {
    auto tensor = dyn_cast<RankedTensorType>(operand.getType());
    if (!tensor)
      continue;
    auto type = MemRefType::get(tensor.getShape(), tensor.getElementType());
    if (op.isDpsInit(&use))
      operand = memref::AllocOp::create(
          b, tensor::getMixedSizes(b, b.getLoc(), operand),
          type.getElementType());
    else if (auto placeholder = operand.getDefiningOp<PlaceholderOp>())
      operand = viewNothing(b, placeholder);
    else
      operand = bufferization::ToBufferOp::create(b, type, operand,
                                                  /*read_only=*/true);
  }
  IRRewriter rewriter(b);
  auto moved = rebuildOnBuffers(rewriter, op, operands);
  for (auto [result, buffer] : llvm::zip(op->getResults(), moved.getDpsInits()))
    result.replaceAllUsesWith(bufferization::ToTensorOp::create(
        b, result.getType(), buffer, /*restrict=*/true, /*writable=*/true));
  op->erase();
  return moved;
}
