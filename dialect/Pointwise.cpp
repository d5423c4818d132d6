#include "dialect/Pointwise.h"

#include "dialect/Axes.h"
#include "dialect/Tensors.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn {

Expr ElementInputs::getQuery() const { return atRows(coordinates); }

Expr ElementInputs::countKeysBeforeQueries(Value scores) const {
  return hoist([&](Builder &outside) {
    Expr keys = sizeOf(outside, {scores, kColumns});
    return keys - sizeOf(outside, {scores, kRows});
  });
}

static bool isScalarBody(Block &body) {
  return llvm::all_of(body.without_terminator(), [](Operation &op) {
    if (auto dim = dyn_cast<tensor::DimOp>(op))
      return dim.getConstantIndex().has_value();
    return isa<linalg::IndexOp, tensor::ExtractOp>(op) ||
           (isa<arith::ArithDialect, math::MathDialect>(op.getDialect()) &&
            llvm::none_of(op.getResultTypes(), llvm::IsaPred<ShapedType>));
  });
}

bool isPointwise(Operation *op) {
  if (auto linalg = dyn_cast<linalg::LinalgOp>(op))
    return op->getNumResults() == 1 && linalg.getNumReductionLoops() == 0 &&
           linalg.getIndexingMapsArray().back().isPermutation() &&
           isScalarBody(*linalg.getBlock());
  if (auto generate = dyn_cast<tensor::GenerateOp>(op))
    return isScalarBody(generate.getBody().front());
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return isa<SplatElementsAttr>(constant.getValue());
  if (auto cast = dyn_cast<tensor::CastOp>(op))
    return cast.getSource().getType().hasRank();
  return isa<Pointwise, tensor::SplatOp, tensor::ExpandShapeOp,
             tensor::CollapseShapeOp, tensor::ExtractSliceOp>(op) ||
         isElementwiseOnTensors(op);
}

bool isElementwiseOnTensors(Operation *op) {
  return OpTrait::hasElementwiseMappableTraits(op) &&
         op->getNumResults() == 1 &&
         isa<RankedTensorType>(op->getResult(0).getType());
}

bool isUniform(Operation *op) {
  auto pointwise = dyn_cast<Pointwise>(op);
  return pointwise && !pointwise.needsCoordinates() &&
         llvm::none_of(op->getOperands().drop_front().getTypes(),
                       llvm::IsaPred<TensorType>);
}

Expr isNotMinusInfinity(Expr bias) {
  Builder &b = bias.builder();
  auto choice = bias.value().getDefiningOp<arith::SelectOp>();
  if (!choice)
    return notEqual(bias, -INFINITY);
  Expr ifTrue = isNotMinusInfinity({b, choice.getTrueValue()});
  Expr ifFalse = isNotMinusInfinity({b, choice.getFalseValue()});
  return select({b, choice.getCondition()}, ifTrue, ifFalse);
}

} // namespace attn
