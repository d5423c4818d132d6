// The attention operators of ONNX Runtime, spelled with graph ops.

#include "lib/Frontend/Onnx/Operators/Quantized.h"
#include "lib/Frontend/Onnx/Operators/Scores.h"

using namespace mlir;

namespace attn::import {

static Heads splitAll(Emitter &emit, const Heads &tokens, int64_t heads,
                      int64_t kvHeads) {
  return {splitHeads(emit, tokens.q, heads),
          splitHeads(emit, tokens.k, kvHeads),
          splitHeads(emit, tokens.v, kvHeads)};
}

/// The part at `index` along `axis`, without that axis.
static Tensor takePart(Emitter &emit, const Tensor &packed, int64_t axis,
                       int64_t index) {
  Shape shape = packed.shape;
  shape.erase(shape.begin() + axis);
  return emit.reshape(emit.slice(packed, axis, {index, 1}), shape);
}

/// Attention and QAttention, after their projection.
static Tensors attendProjected(const Node &node, const Tensor &projected,
                               size_t mask, size_t past,
                               std::optional<size_t> bias) {
  Emitter &emit = node.emit;
  node.requireDefault("do_rotary", 0);
  node.requireDefault("rotary_embedding_dim", 0);
  node.requireDefault("past_present_share_buffer", 0);
  Shape widths;
  if (std::optional<Integers> given = node.integers("qkv_hidden_sizes")) {
    if (given->size() != 3 || *llvm::min_element(*given) < 1 ||
        *llvm::max_element(*given) > kMaxSize)
      refuse("'qkv_hidden_sizes' must be three sizes");
    widths.assign(given->begin(), given->end());
  } else {
    widths.assign(3, emit.divide(projected.size(-1), 3, "the weights' width"));
  }
  int64_t count = countHeads(node, "num_heads");
  Heads heads =
      splitAll(emit, cutInThree(emit, projected, widths), count, count);

  Size before = 0;
  if (node.has(past)) {
    const Tensor &both = node.floats(past, 5);
    emit.symbols.requireEqual(both.size(0), 2, "the first size of past and 2");
    before = both.size(3);
    heads.k = emit.concat({takePart(emit, both, 0, 0), heads.k}, 2);
    heads.v = emit.concat({takePart(emit, both, 0, 1), heads.v}, 2);
  }
  Scores scores(node, heads);
  if (bias)
    scores.addBias(*bias);
  scores.filter(mask);
  scores.applyCausality(before);
  Tensors results = {scores.attend()};
  if (node.wants(1)) {
    Shape shape = heads.k.shape;
    shape.insert(shape.begin(), 1);
    Tensor keys = emit.reshape(heads.k, shape);
    results.push_back(emit.concat({keys, emit.reshape(heads.v, shape)}, 0));
  }
  return results;
}

static Tensors projectedAttention(const Node &node) {
  node.refuseInput(6, "past_sequence_length");
  Tensor product = multiplyAny(node.emit, node.floats(0, 3), node.floats(1, 2));
  return attendProjected(node, addBias(node.emit, product, node.optional(2)),
                         /*mask=*/3, /*past=*/4, /*bias=*/5);
}

static Tensors quantizedAttention(const Node &node) {
  Tensor projected =
      multiplyQuantized(node.emit, getQuantized(node, 0, 3, 6),
                        getQuantized(node, 1, 4, 7), node.floats(2));
  return attendProjected(node, projected, /*mask=*/5, /*past=*/8, /*bias=*/{});
}

/// MultiHeadAttention's Q, K and V, from any of its four layouts.
static Heads unpackHeads(const Node &node) {
  Emitter &emit = node.emit;
  int64_t count = countHeads(node, "num_heads");
  // From `[batch, tokens, heads, parts, d]`.
  auto unpack = [&](size_t input, int64_t parts, int64_t index) {
    const Tensor &packed = node.floats(input, 5);
    Size batch = packed.size(0), tokens = packed.size(1), d = packed.size(4);
    emit.requireShape(packed, {batch, tokens, count, parts, d}, "packed heads");
    return emit.reshape(emit.slice(packed, 3, {index, 1}),
                        {batch, tokens, d * count});
  };
  Heads heads;
  if (!node.has(1) && !node.has(2))
    heads = {unpack(0, 3, 0), unpack(0, 3, 1), unpack(0, 3, 2)};
  else if (!node.has(2))
    heads = {node.floats(0, 3), unpack(1, 2, 0), unpack(1, 2, 1)};
  else
    heads = {node.floats(0, 3), node.floats(1, 3), node.floats(2, 3)};

  // Keys and values of 4 dimensions come from a cache, and have their bias.
  bool isCached = heads.k.rank() == 4 && heads.v.rank() == 4;
  if (node.has(3)) {
    Size hidden = heads.q.size(2);
    Size ofValues = heads.v.size(-1) * (isCached ? count : 1);
    Heads bias =
        cutInThree(emit, node.floats(3, 1), {hidden, hidden, ofValues});
    heads.q = addBias(emit, heads.q, bias.q);
    if (!isCached) {
      heads.k = addBias(emit, heads.k, bias.k);
      heads.v = addBias(emit, heads.v, bias.v);
    }
  }
  if (!isCached)
    return splitAll(emit, heads, count, count);
  emit.symbols.requireEqual(heads.k.size(1), count, "the heads of K and of Q");
  return {splitHeads(emit, heads.q, count), heads.k, heads.v};
}

static Tensors multiHeadAttention(const Node &node) {
  enum Input : uint8_t { Mask = 4, Bias, PastKey, PastValue, Length, Beams };
  node.refuseInput(Length, "past_sequence_length");
  node.refuseInput(Beams, "cache_indirection");
  Heads heads = unpackHeads(node);
  Size before = 0;
  if (node.has(PastKey) || node.has(PastValue)) {
    before = node.floats(PastKey, 4).size(2);
    heads.k = node.emit.concat({node[PastKey], heads.k}, 2);
    heads.v = node.emit.concat({node.floats(PastValue, 4), heads.v}, 2);
  }
  Scores scores(node, heads);
  scores.addBias(Bias);
  scores.filter(Mask);
  scores.applyCausality(before);
  return {scores.attend(), heads.k, heads.v};
}

ArrayRef<Operator> getRuntimeAttentionOperators() {
  static const Operator operators[] = {
      {"com.microsoft.Attention", 7, projectedAttention,
       "do_rotary mask_filter_value num_heads past_present_share_buffer "
       "qkv_hidden_sizes rotary_embedding_dim scale unidirectional"},
      {"com.microsoft.QAttention", 9, quantizedAttention,
       "do_rotary mask_filter_value num_heads past_present_share_buffer scale "
       "unidirectional"},
      {"com.microsoft.MultiHeadAttention", 10, multiHeadAttention,
       "mask_filter_value num_heads scale unidirectional"},
      {"com.microsoft.GroupQueryAttention", 17, groupQueryAttention,
       "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width "
       "kv_num_heads local_window_size num_heads q_norm_epsilon "
       "qk_norm_epsilon "
       "qk_output rotary_interleaved scale sliding_window_cache smooth_softmax "
       "softcap v_quant_type",
       Source::Quantized},
  };
  return operators;
}

} // namespace attn::import
