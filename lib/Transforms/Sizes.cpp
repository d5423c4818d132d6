#include "lib/Transforms/Sizes.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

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

Type getComputeType(Operation *op) {
  auto isF64 = [](Type type) { return getElementTypeOrSelf(type).isF64(); };
  Builder b(op->getLoc(), op->getContext());
  if (llvm::any_of(op->getOperandTypes(), isF64) ||
      llvm::any_of(op->getResultTypes(), isF64))
    return b.getF64Type();
  return b.getF32Type();
}

bool isElementwiseOnTensors(Operation *op) {
  return OpTrait::hasElementwiseMappableTraits(op) &&
         op->getNumResults() == 1 &&
         isa<RankedTensorType>(op->getResult(0).getType());
}

bool isIntegerDivision(Operation *op) {
  return isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp,
             arith::CeilDivSIOp, arith::CeilDivUIOp, arith::RemSIOp,
             arith::RemUIOp>(op);
}

/// Upstream knows the sizes of every producer but an elementwise op.
static LogicalResult skipElementwise(tensor::DimOp op,
                                     PatternRewriter &rewriter) {
  Operation *producer = op.getSource().getDefiningOp();
  if (!producer || !isElementwiseOnTensors(producer))
    return failure();
  rewriter.modifyOpInPlace(op, [&] {
    op.getSourceMutable().assign(producer->getOperands().back());
  });
  return success();
}

void resolveSizes(Scope &scope) {
  RewritePatternSet patterns(scope.getModule().getContext());
  memref::populateResolveRankedShapedTypeResultDimsPatterns(patterns);
  patterns.add(skipElementwise);
  patterns.add(&RequireOp::canonicalize);
  if (scope.isStandalone()) {
    (void)applyPatternsGreedily(scope.getModule(), std::move(patterns));
    return;
  }
  (void)applyOpPatternsGreedily(
      scope.getOps(), std::move(patterns),
      GreedyRewriteConfig().setStrictness(
          GreedyRewriteStrictness::ExistingAndNewOps));
  scope.eraseUnused();
}

} // namespace attn
