#include "lib/Sizes/Sizes.h"

#include "dialect/Shapes.h"
#include "lib/Sizes/BranchSizes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace attn {

std::optional<Extent> findSource(Extent extent) {
  Operation *op = extent.tensor.getDefiningOp();
  if (!op)
    return std::nullopt;
  if (isElementwiseOnTensors(op))
    return Extent(op->getOperands().back(), extent.dimension);
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return ShapedType::isStatic(extent.staticSize())
               ? std::nullopt
               : findCommonSource(branch, extent);
  if (auto transpose = dyn_cast<linalg::TransposeOp>(op))
    return Extent(transpose.getInput(),
                  transpose.getPermutation()[extent.dimension]);
  if (auto dps = dyn_cast<DestinationStyleOpInterface>(op))
    return Extent(dps.getTiedOpOperand(cast<OpResult>(extent.tensor))->get(),
                  extent.dimension);
  if (std::optional<SizeFormulas> sizes = findFormulas(extent.tensor))
    return (*sizes)[extent.dimension].asExtent();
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
    return rewriter.notifyMatchFailure(op, "the source is not elementwise");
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
    return rewriter.notifyMatchFailure(op, "the source is no linalg op");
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
  patterns.add(resolveSizeOfBranch);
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
