// The norms of ONNX Runtime that first add a residual or look up embeddings.

#include "lib/Frontend/Onnx/Operators/Quantized.h"

using namespace mlir;

namespace attn::import {

static constexpr float kDefaultEpsilon = 1e-12F;

/// Each broadcasts to the first. The sum is rounded once.
static Tensor addUp(Emitter &emit, Tensors terms) {
  requireSameType(terms);
  for (Tensor &term : terms)
    term = emit.within(term, terms[0].shape);
  Type type = terms[0].element();
  return emit.map(type, terms, [&](Elements x) {
    Expr sum = x[0].to(widened(type));
    for (Expr term : x.drop_front())
      sum = sum + term.to(widened(type));
    return sum.to(type);
  });
}

template <bool IsRms>
static Tensors skipNormalization(const Node &node) {
  Tensors terms = {node.floats(0, 1), node[1]};
  if (size_t bias = IsRms ? 3 : 4; node.has(bias))
    terms.push_back(node[bias]);
  Tensor sum = addUp(node.emit, terms);
  Tensor shift = !IsRms && node.has(3) ? node.floats(3) : Tensor();
  Tensor result = normalizeRows(node.emit, sum, node.floats(2), shift,
                                node.real("epsilon", kDefaultEpsilon), IsRms);
  // The statistics in between serve only training.
  return {result, {}, {}, sum};
}

static Tensor lookUpRows(Emitter &emit, const Tensor &table,
                         const Tensor &ids) {
  if (table.rank() != 2 || ids.rank() != 2)
    refuse("tables and ids must have 2 dimensions");
  Tensor rows = gatherRows(emit, table, ids);
  rows.isUnsigned = table.isUnsigned;
  return rows;
}

/// The number of tokens in each row of `mask`, or zeros without one.
static Tensor countTokens(const Node &node, size_t mask) {
  Emitter &emit = node.emit;
  Type i32 = emit.b.getI32Type();
  if (!node.has(mask))
    return emit.compute(i32, node[0].shape[0], {}, {}, [&](Point, Elements) {
      return i32Constant(emit.scalars(), 0);
    });
  emit.requireShape(node.indices(mask), node[0].shape, "the mask");
  return emit.reduce(i32, node[0].shape, Operand{node[mask], {0, 1}}, {0}, 0,
                     [](Elements x) { return x[1] + equal(x[0], 1).toI32(); });
}

/// `restore` gives the floats for some rows of the input at a position.
static Tensors embed(const Node &node, const Tensor &givenPositions,
                     function_ref<Tensor(size_t, const Tensor &)> restore) {
  enum Input : uint8_t {
    Ids,
    Segments,
    Words,
    Places,
    Kinds,
    Gain,
    Bias,
    Mask
  };
  Emitter &emit = node.emit;
  if (node.has(Segments) != node.has(Kinds))
    refuse("segment_ids and segment_embedding go together");
  auto lookUp = [&](Input table, const Tensor &ids) {
    return restore(table, lookUpRows(emit, node[table], ids));
  };
  Tensors terms = {lookUp(Words, node.indices(Ids))};
  Tensor positions = givenPositions;
  if (!positions.value)
    positions =
        emit.compute(emit.b.getI64Type(), {1, node[Ids].shape[1]}, {}, {},
                     [](Point point, Elements) { return point[1].toI64(); });
  terms.push_back(lookUp(Places, positions));
  if (node.has(Segments)) {
    emit.requireShape(node.indices(Segments), node[Ids].shape, "segment_ids");
    terms.push_back(lookUp(Kinds, node[Segments]));
  }
  Tensor sum = addUp(emit, terms), gain = restore(Gain, node[Gain]);
  Tensor result =
      normalizeRows(emit, sum, gain, restore(Bias, node[Bias]),
                    node.real("epsilon", kDefaultEpsilon), /*isRms=*/false);
  return {result, countTokens(node, Mask), sum};
}

static Tensors embedNormalization(const Node &node) {
  return embed(node, node.has(8) ? node.indices(8) : Tensor(),
               [&](size_t input, const Tensor &rows) {
                 node.floats(input);
                 return rows;
               });
}

static Tensors quantizedEmbedNormalization(const Node &node) {
  constexpr size_t kToScale = 6, kToZero = 11;
  return embed(node, {}, [&](size_t input, const Tensor &rows) {
    Quantized table =
        getQuantized(node, input, input + kToScale, input + kToZero);
    table.numbers = rows;
    return dequantize(node.emit, table, table.scale.element(), /*axis=*/-1);
  });
}

ArrayRef<Operator> getFusedNormOperators() {
  static const Operator operators[] = {
      {"com.microsoft.SkipLayerNormalization", 5, skipNormalization<false>,
       "epsilon"},
      {"com.microsoft.SkipSimplifiedLayerNormalization", 4,
       skipNormalization<true>, "epsilon"},
      // `mask_index_type` says only whether the second output is there.
      {"com.microsoft.EmbedLayerNormalization", 9, embedNormalization,
       "epsilon mask_index_type"},
      {"com.microsoft.QEmbedLayerNormalization", 18,
       quantizedEmbedNormalization, "epsilon"},
  };
  return operators;
}

} // namespace attn::import
