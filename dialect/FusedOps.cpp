// Verifiers of the fused level. The labels are Spec.md's.

#include "dialect/Verify.h"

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
  // C6
  if (failed(viewShapes(*this, shapes)))
    return failure();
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
  // C11
  if (getUnnormalized() && getOutputs().size() == 2)
    return emitOpError("has no log-sum-exp if it is unnormalized");
  if (!getUnnormalized() && !getEpilogue().empty())
    return emitOpError("may have an epilogue only if it is unnormalized");
  return success();
}

LogicalResult AttentionOp::verifyRegions() {
  // C12
  if (failed(verifyEpilogue(getEpilogue(), getRank(), getEpilogueCaptures())))
    return failure();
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
