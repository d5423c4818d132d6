// The ops of an attention's backward pass. The labels are Spec.md's.

#include "dialect/GradientOps.h"

#include "dialect/ScoreRegions.h"
#include "dialect/Shapes.h"
#include "dialect/Verify.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace attn;

template <typename Op>
static LogicalResult stateGradients(Op op, const AttentionExtents &extents,
                                    ShapeFacts &facts) {
  // C1
  if (failed(stateOperands(op, extents, facts)) ||
      failed(verifySegments(op, op.getSegments(), extents)))
    return failure();
  // C2
  if (getElementTypeOrSelf(op.getOutputGradient()) !=
      getElementTypeOrSelf(op.getQuery()))
    return op.emitOpError("needs dO in the element type of Q");
  // C3
  ArrayRef<Extent> rows = ArrayRef(extents.output).drop_back();
  auto fits = [&](Value statistic) {
    return facts.allEqual(extentsOf(statistic), rows);
  };
  if (!op.isUnnormalized() && (op.getStatistics().size() != 3 ||
                               !llvm::all_of(op.getStatistics(), fits)))
    return op.emitOpError()
           << "needs 3 statistics of " << toString(rows) << ", or none";
  return success();
}

template <typename Op>
static LogicalResult verifyRegionsArePresent(Op op) {
  // C5
  if (op.isUnnormalized() && !op.getWeight().empty())
    return op.emitOpError("may have a weight region only with a softmax");
  if (op.getSegments() && (op.getScore().empty() || op.getDerivative().empty()))
    return op.emitOpError("needs a score and a derivative for its segments");
  return success();
}

template <typename Op>
static SmallVector<ScalarRegion> describeRegions(Op op, Type coordinate) {
  mlir::Builder b(op.getContext());
  auto describe = [&](Region &region, StringRef name, unsigned floats,
                      SmallVector<Type, 2> results = {}) {
    return ScalarRegion{&region,           name,       floats,
                        op.getRank(),      coordinate, op.getCaptures(),
                        std::move(results)};
  };
  unsigned products = op.getProductCount();
  return {describe(op.getScore(), "score", products),
          describe(op.getMask(), "mask", 0, {b.getI1Type()}),
          describe(op.getWeight(), "weight", 1),
          describe(op.getDerivative(), "derivative",
                   products + kDerivativeFloats,
                   SmallVector<Type, 2>(products, b.getF32Type()))};
}

//===----------------------------------------------------------------------===//
// attn.attention_backward
//===----------------------------------------------------------------------===//

/// Between the properties of an attention and those of its backward pass.
static void copyAttributes(const auto &from, auto &to) {
  to.scale = from.scale;
  to.query_layout = from.query_layout;
  to.key_layout = from.key_layout;
  to.value_layout = from.value_layout;
  to.output_layout = from.output_layout;
  to.segments = from.segments;
}

void AttentionBackwardOp::build(OpBuilder &, OperationState &state,
                                AttentionOp forward, Value outputGradient,
                                ValueRange statistics, Value dq, Value dk,
                                Value dv, ValueRange sums) {
  auto &properties = state.getOrAddProperties<Properties>();
  int32_t *size = properties.operandSegmentSizes.data();
  auto add = [&](ValueRange operands) {
    state.addOperands(operands);
    *size++ = static_cast<int32_t>(operands.size());
  };
  for (Value input : forward->getOperands().take_front(3))
    add(input);
  add(outputGradient);
  add(statistics);
  add(forward.getCaptures());
  size_t inputs = state.operands.size();
  for (Value gradient : {dq, dk, dv})
    add(gradient ? ValueRange(gradient) : ValueRange());
  add(sums);
  for (Value gradient : llvm::drop_begin(state.operands, inputs))
    if (isa<TensorType>(gradient.getType()))
      state.addTypes(gradient.getType());

  copyAttributes(forward.getProperties(), properties);
  for (Region *region :
       {&forward.getScore(), &forward.getMask(), &forward.getWeight()}) {
    IRMapping copies;
    Region *copy = state.addRegion();
    region->cloneInto(copy, copies);
    // The term of a reduction matters only to the derivative.
    if (!copy->empty() && copy->front().back().getNumOperands() > 1)
      copy->front().back().eraseOperand(1);
  }
  state.addRegion();
}

MutableOperandRange AttentionBackwardOp::getDpsInitsMutable() {
  constexpr unsigned matrices = 4;
  unsigned first = matrices + getStatistics().size() + getCaptures().size();
  return {*this, first, getNumOperands() - first};
}

void AttentionBackwardOp::addCapture(Value capture) {
  getCapturesMutable().append(capture);
  for (Region &region : (*this)->getRegions())
    if (!region.empty())
      region.addArgument(typeInRegion(capture), capture.getLoc());
}

OwningOpRef<AttentionOp> AttentionBackwardOp::createForward() {
  OpBuilder b(getContext());
  auto forward =
      AttentionOp::create(b, getLoc(), getQuery(), getKey(), getValue(),
                          ValueRange(getOutputGradient()));
  forward.getCapturesMutable().append(getCaptures());
  forward.setUnnormalized(isUnnormalized());
  copyAttributes(getProperties(), forward.getProperties());
  IRMapping copies;
  getScore().cloneInto(&forward.getScore(), copies);
  getMask().cloneInto(&forward.getMask(), copies);
  getWeight().cloneInto(&forward.getWeight(), copies);
  return forward;
}

LogicalResult AttentionBackwardOp::stateShapes(ShapeFacts &facts) {
  // C1
  AttentionExtents extents;
  if (failed(viewOperands(*this, getOutputGradient(), extents)) ||
      failed(stateGradients(*this, extents, facts)))
    return failure();
  // C4
  std::pair<Value, Value> pairs[] = {{getQueryGradient(), getQuery()},
                                     {getKeyGradient(), getKey()},
                                     {getValueGradient(), getValue()}};
  for (auto [gradient, operand] : pairs)
    if (gradient && !facts.allEqual(extentsOf(gradient), extentsOf(operand)))
      return emitOpError() << "needs a gradient of "
                           << toString(shapeOf(operand)) << ", not "
                           << toString(shapeOf(gradient));
  return success();
}

LogicalResult AttentionBackwardOp::verify() {
  // C1
  if (!getScale().isFiniteNonZero() || getScale().isNegative())
    return emitOpError("needs a positive finite scale");
  return verifyRegionsArePresent(*this);
}

SmallVector<ScalarRegion> AttentionBackwardOp::getScalarRegions() {
  return describeRegions(*this, IndexType::get(getContext()));
}

void AttentionBackwardOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

//===----------------------------------------------------------------------===//
// attn.partial_backward
//===----------------------------------------------------------------------===//

LogicalResult PartialBackwardOp::verify() {
  // C1
  ShapeFacts facts;
  if (failed(stateGradients(*this,
                            {extentsOf(getQuery()), extentsOf(getKey()),
                             extentsOf(getValue()),
                             extentsOf(getOutputGradient())},
                            facts)))
    return failure();
  // C2
  if (getOrigin().size() + 1 != getRank())
    return emitOpError() << "needs " << getRank() - 1 << " coordinates, not "
                         << getOrigin().size();
  // C3
  bool sumsStreamedRows = getStreamsKeys()
                              ? getKeyGradient() || getValueGradient()
                              : getQueryGradient() != nullptr;
  if (sumsStreamedRows && !getAdds())
    return emitOpError("can only add to the gradient of the rows it streams");
  return success();
}

LogicalResult PartialBackwardOp::verifyRegions() {
  // C4
  if (!mapsStepsToTiles(getTiles()))
    return emitOpError(
        "needs a tiles region from a step to a begin, an end and an i1");
  // C1
  return verifyRegionsArePresent(*this);
}

SmallVector<ScalarRegion> PartialBackwardOp::getScalarRegions() {
  return describeRegions(*this, IntegerType::get(getContext(), 32));
}

//===----------------------------------------------------------------------===//
// attn.accumulate
//===----------------------------------------------------------------------===//

LogicalResult AccumulateOp::verify() {
  // C1
  ValueRange sums;
  auto findSums = [&](auto parent) {
    if (parent && (*this)->getParentRegion() == &parent.getDerivative())
      sums = parent.getSums();
  };
  findSums(dyn_cast_if_present<AttentionBackwardOp>((*this)->getParentOp()));
  findSums(dyn_cast_if_present<PartialBackwardOp>((*this)->getParentOp()));
  if (getSum() >= sums.size())
    return emitOpError() << "needs to be in the derivative of an op with sum "
                         << getSum();
  // C2
  int64_t rank = rankOf(sums[getSum()]);
  if (std::ssize(getIndices()) != rank)
    return emitOpError() << "needs " << rank << " indices, not "
                         << getIndices().size();
  return success();
}
