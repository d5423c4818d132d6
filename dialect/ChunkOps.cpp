// Verifiers of retention in linear time. The labels are Spec.md's.

#include "dialect/RecurrenceOps.h"
#include "dialect/Shapes.h"
#include "dialect/Verify.h"

using namespace mlir;
using namespace attn;

/// The decay takes the batch coordinates and an age.
template <typename Op>
static SmallVector<ScalarRegion> describeRegions(Op op, unsigned batchRank) {
  return {{.region = &op.getDecay(),
           .name = "decay",
           .rank = batchRank + 1,
           .captures = op.getCaptures()},
          describeEpilogue(op.getEpilogue(), batchRank + 2,
                           op.getEpilogueCaptures())};
}

LogicalResult RetentionOp::stateShapes(ShapeFacts &facts) {
  // C2
  if (getOutputs().empty() || getOutputs().size() > 2)
    return emitOpError("needs one output, or two with the state");
  // C1
  AttentionExtents extents;
  if (failed(viewOperands(*this, extents)) ||
      failed(stateOperands(*this, extents, facts)))
    return failure();

  // C2
  Extents expected = extents.output;
  atRows(expected) = atColumns(extents.key);
  SmallVector<Value> states(getOutputs().drop_front());
  if (getState())
    states.push_back(getState());
  for (Value state : states)
    if (!getElementTypeOrSelf(state).isF32() ||
        !facts.allEqual(extentsOf(state), expected))
      return emitOpError() << "needs f32 states of " << toString(expected)
                           << ", not " << state.getType();
  return success();
}

SmallVector<ScalarRegion> RetentionOp::getScalarRegions() {
  return describeRegions(*this, getRank() - 2); // C3
}

void RetentionOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

LogicalResult ChunksOp::verify() {
  // C1
  Shape key = shapeOf(getKey()), value = shapeOf(getValue());
  ShapeFacts facts;
  AttentionExtents extents = {extentsOf(getQuery()),
                              extentsOf(getKey()),
                              extentsOf(getValue()),
                              {{getQuery(), kRows}, {getValue(), kColumns}}};
  if (getOutput())
    extents.output = extentsOf(getOutput());
  if (failed(stateOperands(*this, extents, facts)))
    return failure();
  // C2
  for (Value state : {getInitial(), getFinal()})
    if (failed(verifyCompatibleShape(shapeOf(state), {key[1], value[1]})))
      return emitOpError() << "needs states of "
                           << toString(Shape{key[1], value[1]}) << ", not "
                           << toString(shapeOf(state));
  // C3
  if (getOrigin().empty())
    return emitOpError("needs the batch coordinates and a column");
  if (isRecurrent() ? !getOutput() : getChunk() % 16 != 0)
    return emitOpError("needs a chunk that is a multiple of 16, or 1 and an "
                       "output");
  return success();
}

SmallVector<ScalarRegion> ChunksOp::getScalarRegions() {
  return describeRegions(*this, getOrigin().size() - 1); // C1
}
