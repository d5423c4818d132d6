// Verifiers of the fused level. The labels are Spec.md's.

#include "dialect/Verify.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace attn;

static Shape shapeOf(Value value) {
  return cast<ShapedType>(value.getType()).getShape();
}

LogicalResult AttentionOp::verify() {
  // C5
  if (getOutputs().empty() || getOutputs().size() > 2)
    return emitOpError("needs one output, or two with the log-sum-exp");

  AttentionShapes shapes = {.paged = getPageTable() != nullptr};
  auto view = [](Value operand, std::optional<Shape> layout,
                 SmallVector<int64_t> &shape) {
    shape.assign(shapeOf(operand));
    if (!layout)
      return true;
    if (layout->size() != shape.size() || !isPermutationVector(*layout))
      return false;
    shape = applyPermutation(shape, *layout);
    return true;
  };
  // C6
  if (!view(getQuery(), getQueryLayout(), shapes.query) ||
      !view(getKey(), getKeyLayout(), shapes.key) ||
      !view(getValue(), getValueLayout(), shapes.value) ||
      !view(getOutputs()[0], getOutputLayout(), shapes.output))
    return emitOpError("has a layout that does not permute its operand");
  if (failed(verifyOperands(*this, shapes)))
    return failure();

  // C5
  Shape rows = Shape(shapes.output).drop_back();
  if (getOutputs().size() == 2 &&
      failed(verifyCompatibleShape(shapeOf(getOutputs()[1]), rows)))
    return emitOpError() << "needs a log-sum-exp of " << toString(rows)
                         << ", not " << toString(shapeOf(getOutputs()[1]));
  // C10
  if (!getScale().isFiniteNonZero() || getScale().isNegative())
    return emitOpError("needs a positive finite scale");
  return success();
}

LogicalResult AttentionOp::verifyRegions() {
  return verifyScalarRegions(getScore(), getMask(),
                             IndexType::get(getContext()), getRank(),
                             getCaptures());
}

void AttentionOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

LogicalResult ReadOp::verify() {
  // C1
  unsigned rank = getTable().getType().getRank();
  if (getIndices().size() != rank)
    return emitOpError() << "needs " << rank << " indices, not "
                         << getIndices().size();
  return success();
}

LogicalResult RequireOp::verify() {
  // C1
  if (getMessage().count("{}") != getValues().size())
    return emitOpError("needs one value for each {} in its message");
  return success();
}
