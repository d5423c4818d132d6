// The graph ops of gated linear attention. The labels are Spec.md's.

#include "dialect/RecurrenceOps.h"

#include "dialect/RecurrenceShapes.h"
#include "dialect/Tensors.h"
#include "dialect/TokenLoop.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

bool broadcasts(ArrayRef<Extent> from, ArrayRef<Extent> to, ShapeFacts &facts) {
  return from.size() <= to.size() &&
         llvm::equal(from, to.take_back(from.size()), [&](Extent x, Extent y) {
           return x.staticSize() == 1 || facts.equal(x, y);
         });
}

LogicalResult stateSequences(Operation *op, Value sequences, Extent tokens,
                             SizeFormulas &states, ShapeFacts &facts) {
  if (!sequences)
    return success();
  Extent boundaries(sequences, 0);
  if (states.size() < 3 ||
      !facts.exactly(*states[0].asExtent(), 1, "row holds packed sequences") ||
      !facts.atLeast(boundaries, 1, "boundary is the least"))
    return op->emitOpError("needs a first dimension of 1 to pack sequences "
                           "into, and at least one boundary");
  states[0] = SizeFormula::difference(boundaries, 1);
  if (SizeChecks *checks = facts.checks) {
    Expr count = sizeOf(checks->b, tokens);
    Expr hasSequence = states[0].emit(checks->b) > 0;
    checks->require(hasSequence | equal(count, 0),
                    "there is no sequence for {} tokens", count);
  }
  return success();
}

LogicalResult stateSizes(Operation *op, StringRef noun, Value tensor,
                         SizeFormulas &sizes, ShapeFacts &facts) {
  auto fits = [&](int64_t i) { return facts.unify(sizes[i], {tensor, i}); };
  if (!tensor || (rankOf(tensor) == std::ssize(sizes) &&
                  llvm::all_of(llvm::seq(rankOf(tensor)), fits)))
    return success();
  return op->emitOpError() << "needs " << noun << " of "
                           << toString(getStaticShape(sizes)) << ", not "
                           << toString(shapeOf(tensor));
}

//===----------------------------------------------------------------------===//
// attn.recurrence
//===----------------------------------------------------------------------===//

LogicalResult RecurrenceOp::stateShapes(ShapeFacts &facts) {
  Value query = getQuery(), key = getKey(), value = getValue();
  auto refuse = [&](StringRef need) {
    return emitOpError() << "needs " << need << ": Q is "
                         << toString(shapeOf(query)) << ", K "
                         << toString(shapeOf(key)) << " and V "
                         << toString(shapeOf(value));
  };
  // C1
  int64_t rank = rankOf(value);
  if (rank < 2 || rankOf(query) != rank || rankOf(key) != rank ||
      !facts.equal({query, kColumns}, {key, kColumns}) ||
      !facts.equal({query, kRows}, {value, kRows}) ||
      !facts.equal({key, kRows}, {value, kRows}))
    return refuse("Q and K of [batch, n, dk] and V of [batch, n, dv]");
  // C2
  SizeFormulas sizes = formulasOf(value), states = sizes;
  if (getGrouped()) {
    if (rank < (getSequences() ? 4 : 3) ||
        !facts.divides({value, kHeads}, {query, kHeads}))
      return refuse("heads of V that divide Q's");
    atHeads(sizes) = Extent(query, kHeads);
  }
  for (int64_t i : llvm::seq(rank - 2))
    if (!facts.divides({key, i}, {value, i}) ||
        !facts.divides({query, i}, *sizes[i].asExtent()))
      return refuse("batch sizes of Q and K that divide V's");
  // C3
  atRows(states) = Extent(key, kColumns);
  Extents gated = extentsOf(value);
  atColumns(gated) = Extent(key, kColumns);
  if (getGate() && !broadcasts(extentsOf(getGate()), gated, facts))
    return emitOpError() << "cannot broadcast the gate's "
                         << toString(shapeOf(getGate())) << " to "
                         << toString(gated);
  // C4
  if (getBeta() && !facts.broadcasts(getBeta(), value, 1))
    return emitOpError() << "cannot broadcast beta's "
                         << toString(shapeOf(getBeta())) << " to "
                         << toString(shapeOf(value).drop_back());
  // C5, C6
  if (failed(stateSequences(*this, getSequences(), {value, kRows}, states,
                            facts)) ||
      failed(stateSizes(*this, "a state", getState(), states, facts)))
    return failure();
  (void)facts.give(sizes);
  return facts.give(states);
}

LogicalResult RecurrenceOp::verify() {
  // C7
  if (!std::isfinite(static_cast<float>(getScale().convertToDouble())))
    return emitOpError("needs a scale that is finite in f32");
  return success();
}

SmallVector<Value> RecurrenceOp::decompose(Builder &b) {
  Exprs batch = sizesOf(b, getValue());
  batch.pop_back_n(2);
  RecurrenceOperands results =
      runTokenLoop(b,
                   {.query = getQuery(),
                    .key = getKey(),
                    .value = getValue(),
                    .gate = getGate(),
                    .beta = getBeta(),
                    .state = getState(),
                    .sequences = getSequences()},
                   {.type = getComputeType(*this),
                    .batch = batch,
                    .delta = getDelta(),
                    .grouped = getGrouped(),
                    .scale = getScale().convertToDouble()});
  auto convert = [&](Value computed, Value result) {
    return mapTensors(b, whole(computed), whole(createEmptyLike(b, result)),
                      [](Elements x) { return x[0].to(x[1].type()); });
  };
  return {convert(results.output, getResult()),
          convert(results.finalState, getFinalState())};
}

//===----------------------------------------------------------------------===//
// attn.causal_conv
//===----------------------------------------------------------------------===//

LogicalResult CausalConvOp::stateShapes(ShapeFacts &facts) {
  SizeFormulas states;
  if (failed(stateConvolution(*this, states, facts)))
    return failure();
  (void)facts.give(formulasOf(getInput()));
  return facts.give(states);
}

/// The input of one channel at `token`, or the state's if that lies before the
/// sequence's `begin`. `batch` holds the state's coordinates.
static Expr sample(CausalConvOp op, Exprs batch, Expr channel, Expr token,
                   Expr begin) {
  Builder &b = token.builder();
  Type type = getComputeType(op);
  auto read = [&](Value tensor, Expr row, Expr column) {
    Exprs point = batch;
    if (tensor == op.getInput() && op.getSequences())
      point[0] = indexConstant(b, 0);
    point.append({row, column});
    scf::YieldOp::create(b, extract(b, tensor, point).to(type).value());
  };
  auto branch = scf::IfOp::create(
      b, (token >= begin).value(),
      [&](OpBuilder &, Location) {
        op.getChannelsLast() ? read(op.getInput(), token, channel)
                             : read(op.getInput(), channel, token);
      },
      [&](OpBuilder &, Location) {
        if (op.getState())
          return read(op.getState(), channel, token - begin + op.getHistory());
        scf::YieldOp::create(b, constant(b, type, 0).value());
      });
  return {b, branch.getResult(0)};
}

SmallVector<Value> CausalConvOp::decompose(Builder &b) {
  Type type = getComputeType(*this);
  Value sequences = getSequences();
  Expr tokens = sizeOf(b, getTokens());
  Value owners = sequences ? findOwners(b, sequences, tokens) : Value();
  auto boundary = [&](Expr sequence) {
    return clamp(extract(b, sequences, sequence).toIndex(), 0, tokens);
  };

  Value output = mapTensors(
      b, {}, whole(createEmptyLike(b, getResult())), [&](Elements x) {
        Exprs batch = getPoint(b, getResult());
        Expr token = batch[getTokens().dimension];
        Expr channel = batch[getChannels().dimension];
        batch.pop_back_n(2);
        if (sequences)
          batch[0] = extract(b, owners, token);
        Expr begin = sequences ? boundary(batch[0]) : token.like(0);
        Expr sum = getBias() ? extract(b, getBias(), channel).to(type)
                             : constant(b, type, 0);
        for (int64_t tap : llvm::seq(getTaps())) {
          Expr weight =
              extract(b, getWeight(), {channel, indexConstant(b, tap)});
          Expr earlier = token + (tap * getDilation()) - getHistory();
          Expr input = sample(*this, batch, channel, earlier, begin);
          sum = sum + weight.to(type) * input;
        }
        return sum.to(x[0].type());
      });
  Value state = mapTensors(
      b, {}, whole(createEmptyLike(b, getFinalState())), [&](Elements x) {
        Exprs batch = getPoint(b, getFinalState());
        Expr slot = batch.pop_back_val(), channel = batch.pop_back_val();
        Expr begin = sequences ? boundary(batch[0]) : slot.like(0);
        Expr end = sequences ? boundary(batch[0] + 1) : tokens;
        return sample(*this, batch, channel, end + slot - getHistory(), begin)
            .to(x[0].type());
      });
  return {output, state};
}

} // namespace attn
