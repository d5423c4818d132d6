// The labels are Spec.md's.

#include "dialect/Loads.h"

#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "dialect/Tensors.h"

using namespace mlir;

namespace attn {

LogicalResult PlaceholderOp::verify() {
  // C1
  if (getSizes().size() != getType().getNumDynamicDims())
    return emitOpError() << "needs " << getType().getNumDynamicDims()
                         << " sizes, not " << getSizes().size();
  // C2
  for (OpOperand &use : getResult().getUses()) {
    auto user = dyn_cast<LoadRegions>(use.getOwner());
    if (user ? !user.getLoad(use.getOperandNumber())
             : !isa<tensor::DimOp, tensor::CastOp>(use.getOwner()))
      return emitOpError() << "has no elements for "
                           << use.getOwner()->getName()
                           << " to read: it needs a load region";
  }
  return success();
}

LogicalResult
PlaceholderOp::reifyResultShapes(OpBuilder &b,
                                 ReifiedRankedShapedTypeDims &shapes) {
  shapes = {getMixedValues(getType().getShape(), getSizes(), b)};
  return success();
}

Value createPlaceholder(Builder &b, ArrayRef<Extent> extents, Type element) {
  SmallVector<int64_t> shape;
  SmallVector<Value> sizes;
  for (Extent extent : extents) {
    shape.push_back(extent.staticSize());
    if (ShapedType::isDynamic(shape.back()))
      sizes.push_back(sizeOf(b, extent));
  }
  return PlaceholderOp::create(b, RankedTensorType::get(shape, element), sizes);
}

LoadRegions addLoadRegions(LoadRegions op) {
  if (!op.getLoadRegions().empty())
    return op;
  // An attention of version 1 also lacks `weight`.
  auto attention = dyn_cast<AttentionOp>(*op);
  unsigned missing =
      op.countMatrices() + (attention && attention.getLaterRegions().empty());
  Operation *copy = OpBuilder(op).insert(Operation::create(
      op.getLoc(), op->getName(), op->getResultTypes(), op->getOperands(),
      op->getDiscardableAttrDictionary(), op->getPropertiesStorage(), {},
      op->getNumRegions() + missing));
  for (auto [from, to] : llvm::zip_first(op->getRegions(), copy->getRegions()))
    to.takeBody(from);
  op->replaceAllUsesWith(copy);
  op->erase();
  return cast<LoadRegions>(copy);
}

SmallVector<Region *> findCapturingRegions(LoadRegions op) {
  SmallVector<Region *> regions;
  for (const ScalarRegion &scalar : cast<ScoreRegions>(*op).getScalarRegions())
    if (!scalar.region->empty() && !scalar.mayNormalize)
      regions.push_back(scalar.region);
  return regions;
}

void setLoad(LoadRegions op, unsigned operand, Value placeholder,
             Region &region, ValueRange captures) {
  for (Value capture : captures) {
    if (llvm::is_contained(OperandRange(op.getCapturesMutable()), capture))
      continue;
    for (Region *other : findCapturingRegions(op))
      other->addArgument(typeInRegion(capture), capture.getLoc());
    op.getCapturesMutable().append(capture);
  }
  unsigned rank = rankOf(placeholder);
  for (Value capture : OperandRange(op.getCapturesMutable())) {
    Value argument =
        region.addArgument(typeInRegion(capture), capture.getLoc());
    for (auto [i, own] : llvm::enumerate(captures))
      if (own == capture)
        region.getArgument(rank + i).replaceAllUsesWith(argument);
  }
  region.front().eraseArguments(rank, captures.size());
  op.getLoadRegions()[operand].takeBody(region);
  op->setOperand(operand, placeholder);
}

SmallVector<ScalarRegion> describeLoads(LoadRegions op, Type coordinate) {
  SmallVector<ScalarRegion> regions;
  for (auto [region, matrix] :
       llvm::zip(op.getLoadRegions(), op->getOperands()))
    regions.push_back({.region = &region,
                       .name = "load",
                       .rank = static_cast<unsigned>(rankOf(matrix)),
                       .coordinate = coordinate,
                       .captures = OperandRange(op.getCapturesMutable())});
  return regions;
}

LogicalResult verifyLoads(LoadRegions op) {
  for (unsigned i : llvm::seq(op.countMatrices())) {
    Value matrix = op->getOperand(i);
    while (auto cast = matrix.getDefiningOp<tensor::CastOp>())
      matrix = cast.getSource();
    if (op.getLoad(i) && isa<TensorType>(matrix.getType()) &&
        !matrix.getDefiningOp<PlaceholderOp>())
      return op.emitOpError() << "needs an attn.placeholder as operand " << i
                              << ", which has a load region";
  }
  return success();
}

} // namespace attn
