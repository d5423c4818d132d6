#include "lib/Sizes/Sizes.h"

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

static std::optional<Extent> findSourceInLayer(Operation *op,
                                               int64_t dimension) {
  int64_t fromEnd =
      dimension - cast<ShapedType>(op->getResultTypes()[0]).getRank();
  if (auto linear = dyn_cast<LinearOp>(op); linear && fromEnd == -1)
    return linear.getOutputWidth();
  if (isa<SplitHeadsOp, ConcatHeadsOp>(op) &&
      (fromEnd == -1 || (fromEnd == -3 && isa<SplitHeadsOp>(op))))
    return std::nullopt;
  return Extent(op->getOperand(0), fromEnd == -2 ? -2 : dimension);
}

std::optional<Extent> findSource(Extent extent) {
  Operation *op = extent.tensor.getDefiningOp();
  if (!op)
    return std::nullopt;
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return matmul.getSourceOf(extent.dimension);
  if (auto paged = dyn_cast<PagedOp>(op); paged && extent.dimension != 2)
    return Extent(op->getOperand(extent.dimension == 0), extent.dimension);
  if (isa<ScaleOp, MaskOp, SoftmaxOp, LogSumExpOp, MergeOp>(op))
    return Extent(op->getOperand(0), extent.dimension);
  if (isa<DecayOp, GroupNormOp>(op))
    return Extent(op->getOperand(0), extent.dimension);
  if (isElementwiseOnTensors(op))
    return Extent(op->getOperands().back(), extent.dimension);
  if (isa<LinearOp, SplitHeadsOp, ConcatHeadsOp, RopeOp>(op))
    return findSourceInLayer(op, extent.dimension);
  if (auto transpose = dyn_cast<linalg::TransposeOp>(op))
    return Extent(transpose.getInput(),
                  transpose.getPermutation()[extent.dimension]);
  if (auto dps = dyn_cast<DestinationStyleOpInterface>(op))
    return Extent(dps.getTiedOpOperand(cast<OpResult>(extent.tensor))->get(),
                  extent.dimension);
  if (!isa<tensor::EmptyOp, tensor::GenerateOp>(op) ||
      ShapedType::isStatic(extent.staticSize()))
    return std::nullopt;
  auto dim = op->getOperand(extent.type().getDynamicDimIndex(extent.dimension))
                 .getDefiningOp<tensor::DimOp>();
  if (!dim || !dim.getConstantIndex())
    return std::nullopt;
  return Extent(dim.getSource(), *dim.getConstantIndex());
}

bool isOfUnits(Value fine, ArrayRef<ReassociationIndices> groups) {
  return llvm::all_of(groups, [&](const ReassociationIndices &group) {
    return llvm::count_if(group, [&](int64_t i) {
             return Extent(fine, i).staticSize() != 1;
           }) <= 1;
  });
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

/// Upstream asks a linalg op's first input, and so walks back through a whole
/// chain of ops for each of them.
static LogicalResult askDestination(tensor::DimOp op,
                                    PatternRewriter &rewriter) {
  auto producer = op.getSource().getDefiningOp<linalg::LinalgOp>();
  if (!producer)
    return failure();
  Value destination =
      producer.getTiedOpOperand(cast<OpResult>(op.getSource()))->get();
  rewriter.modifyOpInPlace(op,
                           [&] { op.getSourceMutable().assign(destination); });
  return success();
}

void resolveSizes(Scope &scope) {
  RewritePatternSet patterns(scope.getModule().getContext());
  memref::populateResolveRankedShapedTypeResultDimsPatterns(patterns);
  patterns.add(skipElementwise);
  patterns.add(askDestination, /*benefit=*/2);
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
