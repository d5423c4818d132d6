// The fused and tiled ops of attention in linear time. The labels are
// Spec.md's.

#include "dialect/RecurrenceOps.h"
#include "dialect/RecurrenceShapes.h"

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

template <typename Op>
static RecurrenceKind findKind(Op op, ArrayRef<Extent> key,
                               ArrayRef<Extent> value, ArrayRef<Extent> gate) {
  Gating gating =
      op.getGatesValues() ? Gating::ValueChannel : Gating::KeyChannel;
  if (gate.empty())
    gating = op.getDecay().empty() ? Gating::None : Gating::Constant;
  else if (gate.back().staticSize() == 1)
    gating = Gating::Token;
  return {.elementType = getElementTypeOrSelf(op.getKey()),
          .keyWidth = key.back().staticSize(),
          .valueWidth = value.back().staticSize(),
          .gating = gating,
          .delta = op.getDelta(),
          .grouped = op.getGrouped()};
}

/// Nothing for an operand that is absent.
static Extents extentsIfAny(Value operand, std::optional<Shape> layout = {}) {
  return operand ? extentsOf(operand, layout) : Extents();
}

/// Constraints C4 and C5 of attn.linear_attention, for the rows and columns.
template <typename Op>
static LogicalResult stateRule(Op op, const AttentionExtents &extents,
                               ArrayRef<Extent> gate, ArrayRef<Extent> beta,
                               ShapeFacts &facts) {
  // C4
  if ((op.getGate() && !op.getDecay().empty()) ||
      (op.getDelta() ? op.getGatesValues() : op.getResiduals() != nullptr))
    return op.emitOpError("has parts that do not go together");
  // C5
  ArrayRef<Extent> gated =
      ArrayRef(op.getGatesValues() ? extents.value : extents.key).take_back(2);
  auto fits = [&](ArrayRef<Extent> own) {
    return own.size() >= 2 && broadcasts(own.take_back(2), gated, facts);
  };
  if ((op.getGate() && !fits(gate)) ||
      (op.getBeta() && (!fits(beta) || beta.back().staticSize() != 1)))
    return op.emitOpError() << "needs a gate and a column of beta that "
                               "broadcast to "
                            << toString(gated);
  return success();
}

/// The last `count` operands.
static MutableOperandRange lastOperands(Operation *op, unsigned count) {
  return {op, op->getNumOperands() - count, count};
}

//===----------------------------------------------------------------------===//
// attn.linear_attention
//===----------------------------------------------------------------------===//

void LinearAttentionOp::build(OpBuilder &b, OperationState &state,
                              const RecurrenceOperands &x) {
  SmallVector<Type> results;
  for (Value destination : {x.output, x.residuals, x.checkpoints, x.finalState})
    if (destination && isa<TensorType>(destination.getType()))
      results.push_back(destination.getType());
  DenseI64ArrayAttr layout;
  build(b, state, results, x.query, x.key, x.value, x.gate, x.beta, x.state,
        x.sequences, x.offset, ValueRange(), ValueRange(), x.output,
        x.residuals, x.checkpoints, x.finalState, layout, layout, layout,
        layout, layout, layout, /*delta=*/false, /*grouped=*/false,
        /*gates_values=*/false, APFloat(1.0), APFloat(1.0), FloatAttr(),
        FloatAttr());
}

MutableOperandRange LinearAttentionOp::getDpsInitsMutable() {
  return lastOperands(
      *this,
      llvm::sum_of(ArrayRef(getProperties().operandSegmentSizes).take_back(4)));
}

Extents LinearAttentionOp::getBatch() {
  Extents batch = getOutput() ? extentsOf(getOutput(), getOutputLayout())
                              : extentsOf(getDpsInits().front());
  size_t inner = getOutput() || getResiduals() ? 2 : 3;
  batch.pop_back_n(std::min(inner, batch.size()));
  return batch;
}

RecurrenceKind LinearAttentionOp::getKind() {
  return findKind(*this, extentsOf(getKey(), getKeyLayout()),
                  extentsOf(getValue(), getValueLayout()),
                  extentsIfAny(getGate(), getGateLayout()));
}

/// Constraint C6. `batch` is that of the states, before any sequences.
static LogicalResult stateSums(LinearAttentionOp op, ArrayRef<Extent> batch,
                               const AttentionExtents &extents,
                               ShapeFacts &facts) {
  auto sizesWith = [&](ArrayRef<SizeFormula> inner) {
    SizeFormulas sizes(batch);
    llvm::append_range(sizes, inner);
    sizes.emplace_back(extents.value.back());
    return sizes;
  };
  Extent tokens = atRows(extents.key), width = atColumns(extents.key);
  SizeFormula blocks =
      SizeFormula::quotient(tokens, op.getEveryAttr().getInt());
  SizeFormulas states = sizesWith({width}), rows = sizesWith({tokens}),
               checkpoints = sizesWith({blocks, width});
  return success(
      succeeded(stateSequences(op, op.getSequences(), tokens, states, facts)) &&
      succeeded(stateSizes(op, "a state", op.getState(), states, facts)) &&
      succeeded(stateSizes(op, "a state", op.getFinalState(), states, facts)) &&
      succeeded(stateSizes(op, "residuals", op.getResiduals(), rows, facts)) &&
      succeeded(stateSizes(op, "checkpoints", op.getCheckpoints(), checkpoints,
                           facts)));
}

LogicalResult LinearAttentionOp::stateShapes(ShapeFacts &facts) {
  // C2
  if (!getOutput() && ((!getResiduals() && !getCheckpoints()) || getGrouped() ||
                       !getEpilogue().empty()))
    return emitOpError("needs an output");
  // C1
  for (auto [operand, layout] : {std::pair(getQuery(), getQueryLayout()),
                                 {getKey(), getKeyLayout()},
                                 {getValue(), getValueLayout()},
                                 {getGate(), getGateLayout()},
                                 {getBeta(), getBetaLayout()},
                                 {getOutput(), getOutputLayout()}})
    if (operand && !permutes(layout, operand))
      return emitOpError("has a layout that does not permute its operand");
  AttentionExtents extents = {extentsOf(getQuery(), getQueryLayout()),
                              extentsOf(getKey(), getKeyLayout()),
                              extentsOf(getValue(), getValueLayout()),
                              extentsIfAny(getOutput(), getOutputLayout())};
  Extents batch = getBatch();
  if (!getOutput() && extents.query.size() >= 2 && !extents.value.empty()) {
    extents.output = batch;
    extents.output.append({atRows(extents.query), atColumns(extents.value)});
  }
  Extents gate = extentsIfAny(getGate(), getGateLayout());
  Extents beta = extentsIfAny(getBeta(), getBetaLayout());
  if (failed(stateOperands(*this, extents, facts)) ||
      failed(stateRule(*this, extents, gate, beta, facts)))
    return failure();
  // C4
  if (isRetention() ? getDecay().empty() || getBeta() || getDelta() ||
                          getGrouped() || getSequences() || getCheckpoints()
                    : !getDecay().empty() || !facts.equal(atRows(extents.query),
                                                          atRows(extents.key)))
    return emitOpError("needs an offset and a decay alone, or else neither and "
                       "Q and K of one length");
  // C7
  if (getGrouped()) {
    if (batch.size() < (getSequences() ? 2 : 1) || extents.query.size() < 3 ||
        extents.value.size() < 3 ||
        !facts.equal(atHeads(extents.query), batch.back()))
      return emitOpError("needs heads to group");
    batch.back() = atHeads(extents.value);
  }
  for (ArrayRef<Extent> own :
       {ArrayRef(extents.key), ArrayRef(gate), ArrayRef(beta)})
    if (own.size() > batch.size() + 2 ||
        (!own.empty() &&
         !llvm::equal(batchOf(own), ArrayRef(batch).take_back(own.size() - 2),
                      [&](Extent x, Extent y) { return facts.divides(x, y); })))
      return emitOpError() << "has an operand of " << toString(own)
                           << ", whose batch does not divide "
                           << toString(batch);
  return stateSums(*this, batch, extents, facts);
}

SmallVector<ScalarRegion> LinearAttentionOp::getScalarRegions() {
  return describeRegions(*this, getBatch().size()); // C3
}

void LinearAttentionOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

//===----------------------------------------------------------------------===//
// attn.convolve
//===----------------------------------------------------------------------===//

MutableOperandRange ConvolveOp::getDpsInitsMutable() {
  return lastOperands(*this, getFinalState() ? 2 : 1);
}

LogicalResult ConvolveOp::stateShapes(ShapeFacts &facts) {
  // C1
  SizeFormulas states, sizes = formulasOf(getInput());
  return success(
      succeeded(stateConvolution(*this, states, facts)) &&
      succeeded(stateSizes(*this, "an output", getOutput(), sizes, facts)) &&
      succeeded(stateSizes(*this, "a state", getFinalState(), states, facts)));
}

SmallVector<ScalarRegion> ConvolveOp::getScalarRegions() {
  // C2
  ScalarRegion epilogue =
      describeEpilogue(getEpilogue(), rankOf(getOutput()), getCaptures());
  epilogue.mayNormalize = false;
  return {epilogue};
}

void ConvolveOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  getBufferEffects(*this, effects);
}

//===----------------------------------------------------------------------===//
// attn.chunks
//===----------------------------------------------------------------------===//

RecurrenceKind ChunksOp::getKind() {
  return findKind(*this, extentsOf(getKey()), extentsOf(getValue()),
                  extentsIfAny(getGate()));
}

LogicalResult ChunksOp::verify() {
  // C1
  ShapeFacts facts;
  AttentionExtents extents = {extentsOf(getQuery()), extentsOf(getKey()),
                              extentsOf(getValue()), extentsIfAny(getOutput())};
  if (!getOutput()) {
    extents.output = extents.query;
    extents.output.back() = extents.value.back();
  }
  if (failed(stateOperands(*this, extents, facts)) ||
      failed(stateRule(*this, extents, extentsIfAny(getGate()),
                       extentsIfAny(getBeta()), facts)))
    return failure();
  // C2
  SizeFormulas state = {extents.key.back(), extents.value.back()};
  SizeFormulas rows = formulasOf(getValue());
  if (failed(stateSizes(*this, "a state", getInitial(), state, facts)) ||
      failed(stateSizes(*this, "a state", getFinal(), state, facts)) ||
      failed(stateSizes(*this, "residuals", getResiduals(), rows, facts)))
    return failure();
  // C3
  size_t heads = getGrouped() ? 1 : 0;
  if (getOrigin().size() <= heads || extents.query.size() != 2 + heads ||
      extents.output.size() != 2 + heads)
    return emitOpError("needs the batch coordinates and a column, and heads "
                       "exactly if it is grouped");
  if (isRecurrent() && (!getOutput() || getResiduals() || getCheckpoints()))
    return emitOpError("needs just an output for a chunk of 1");
  return success();
}

SmallVector<ScalarRegion> ChunksOp::getScalarRegions() {
  return describeRegions(*this, getOrigin().size() - 1); // C1
}
