#include "lib/Frontend/Onnx/Operators/Scores.h"

using namespace mlir;

namespace attn::import {

Scores::Scores(const Node &node, const Heads &heads)
    : node(node), emit(node.emit), values(heads.v) {
  const auto &[q, k, v] = heads;
  requireSameType({q, k, v});
  emit.requireShape(k, {q.size(0), v.size(1), v.size(2), q.size(3)}, "K");
  emit.symbols.requireEqual(q.size(0), v.size(0), "the batches of Q and V");
  isGrouped = emit.symbols.resolve(q.size(1) - k.size(1)) != 0;
  Tensor dots =
      multiply(emit, emit.refresh(q), emit.refresh(k), widened(q.element()),
               /*transposeRhs=*/true, isGrouped);
  double factor = node.real("scale", 0);
  scores = capScores(
      node,
      scaleDots(emit, dots, factor == 0 ? std::nullopt : std::optional(factor),
                q.size(3)));
}

void Scores::mask(const Tensor &rule) {
  Value within = emit.within(rule, scores.shape).value;
  scores = emit.refresh(scores);
  scores.value = MaskOp::create(emit.b, scores.value, within, AlignmentAttr());
}

void Scores::addBias(size_t input) {
  if (!node.has(input))
    return;
  const Tensor &bias = node.floats(input, 4);
  for (int64_t axis : {-2, -1})
    emit.symbols.requireEqual(bias.size(axis), scores.size(axis),
                              "the sizes of attention_bias and of the scores");
  mask(emit.refresh(bias));
}

/// `bounds` has the end of each sequence's keys, and then perhaps the starts.
Tensor Scores::findKeysInSpans(const Tensor &bounds) {
  Size batch = scores.size(0);
  bool hasStarts = emit.symbols.resolve(bounds.size(0) - batch * 2) == 0;
  if (!hasStarts)
    emit.symbols.requireEqual(bounds.size(0), batch,
                              "the length of the mask and the batch");
  SmallVector<Operand, 2> spans = {{emit.slice(bounds, 0, {0, batch}), {0}}};
  if (hasStarts)
    spans.push_back({emit.slice(bounds, 0, {batch, batch}), {0}});
  return emit.compute(emit.b.getI1Type(), {batch, 1, 1, scores.size(3)}, spans,
                      {}, [&](Point point, Elements x) {
                        Expr isKept = point[3] < x[0].toIndex();
                        return hasStarts ? isKept & (point[3] >= x[1].toIndex())
                                         : isKept;
                      });
}

void Scores::filter(size_t input) {
  if (!node.has(input))
    return;
  const Tensor &given = node.indices(input);
  if (given.rank() < 1 || given.rank() > 3)
    refuse("the mask must have 1, 2 or 3 dimensions");
  Tensor isKept;
  if (given.rank() == 1) {
    isKept = findKeysInSpans(given);
  } else {
    Size queries = given.rank() == 3 ? given.size(1) : 1;
    isKept = emit.map(
        emit.b.getI1Type(),
        emit.reshape(given, {given.size(0), 1, queries, given.size(-1)}),
        [](Elements x) { return x[0] > 0; });
  }
  mask(emit.map(scores.element(), isKept, [&](Elements x) {
    Expr zero = constant(emit.scalars(), scores.element(), 0);
    return select(x[0], zero, node.real("mask_filter_value", -10000));
  }));
}

void Scores::applyCausality(const Size &past) {
  if (!node.integer("unidirectional", 0))
    return;
  Symbols &symbols = emit.symbols;
  Expr offset = symbols.valueOf(past);
  // A single query sees all keys, however many are new.
  if (symbols.resolve(past + scores.size(2) - scores.size(3)) != 0) {
    Expr isSingle = equal(symbols.valueOf(scores.size(2)), 1);
    offset = select(isSingle, symbols.valueOf(scores.size(3)), offset);
  }
  scores = emit.refresh(scores);
  scores.value = MaskOp::create(emit.b, scores.value, offset, AlignmentAttr());
}

Tensor Scores::attend(const Tensor &sinks) {
  scores = emit.refresh(scores);
  Tensor weights = emit.withShape(
      SoftmaxOp::create(emit.b, scores.value, sinks.value), scores.shape);
  return joinHeads(emit, multiply(emit, weights, emit.refresh(values),
                                  values.element(), /*transposeRhs=*/false,
                                  isGrouped));
}

Heads cutInThree(Emitter &emit, const Tensor &packed, ArrayRef<Size> widths) {
  emit.symbols.requireEqual(packed.size(-1), widths[0] + widths[1] + widths[2],
                            "the width of Q, K and V together and its parts'");
  int64_t last = packed.rank() - 1;
  return {emit.slice(packed, last, {0, widths[0]}),
          emit.slice(packed, last, {widths[0], widths[1]}),
          emit.slice(packed, last, {widths[0] + widths[1], widths[2]})};
}

} // namespace attn::import
