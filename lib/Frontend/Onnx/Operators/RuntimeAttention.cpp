// The attention operators of ONNX Runtime, spelled with graph ops.

#include "dialect/AttnDialect.h"
#include "lib/Frontend/Onnx/Operators/Heads.h"
#include "lib/Frontend/Onnx/Operators/Quantized.h"

using namespace mlir;

namespace attn::import {
namespace {

struct Heads {
  Tensor q, k, v;
};

/// One attention, from its scores to its result.
class Scores {
public:
  Scores(const Node &node, const Heads &heads);

  const Shape &shape() const { return scores.shape; }
  /// Applies booleans, or adds floats.
  void mask(const Tensor &rule);
  /// Adds `attention_bias`, if that input is given.
  void addBias(size_t input);
  /// Adds `mask_filter_value` where the input, if given, has padding.
  void filter(size_t input);
  /// With `unidirectional`, the first query sees one key more than `past`.
  void applyCausality(const Size &past);
  Tensor attend(const Tensor &sinks = {});

private:
  Tensor findKeysInSpans(const Tensor &bounds);

  const Node &node;
  Emitter &emit;
  Tensor scores, values;
  bool isGrouped;
};

} // namespace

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

/// The three parts of the last dimension, which have these `widths`.
static Heads cutInThree(Emitter &emit, const Tensor &packed,
                        ArrayRef<Size> widths) {
  emit.symbols.requireEqual(packed.size(-1), widths[0] + widths[1] + widths[2],
                            "the width of Q, K and V together and its parts'");
  int64_t last = packed.rank() - 1;
  return {emit.slice(packed, last, {0, widths[0]}),
          emit.slice(packed, last, {widths[0], widths[1]}),
          emit.slice(packed, last, {widths[0] + widths[1], widths[2]})};
}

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

namespace {

/// GroupQueryAttention, whose sequences each have their own length.
class GroupQuery {
public:
  explicit GroupQuery(const Node &node) : node(node), emit(node.emit) {}

  Tensors run();

private:
  enum Input : uint8_t {
    Query,
    Key,
    Value,
    PastKey,
    PastValue,
    LastKeys,
    Total,
    Cosines,
    Sines,
    Positions,
    Bias,
    Sinks,
    KeyScale,
    ValueScale,
    QueryNorm,
    KeyNorm,
    QueryLengths,
  };

  void refuseExtensions();
  Heads getHeads();
  void findSpans(const Size &batch, const Size &tokens);
  Tensor findPositions(const Size &tokens);
  void rotate(Heads &heads);
  Tensor append(const Tensor &rows, Input past);
  Tensor findVisibleKeys(const Shape &scores);
  Tensor getSinks(const Size &heads);

  const Node &node;
  Emitter &emit;
  Size total;
  /// For each sequence, where its new tokens begin and where its keys end.
  Tensor starts, ends;
};

} // namespace

void GroupQuery::refuseExtensions() {
  for (StringRef name :
       {"kv_cache_bit_width", "qk_output", "sliding_window_cache"})
    node.requireDefault(name, 0);
  for (StringRef name : {"k_quant_type", "v_quant_type"})
    if (node.text(name, "NONE") != "NONE")
      refuse("only a '{}' of NONE is supported", name.str());
  node.refuseInput(KeyScale, "k_scale");
  node.refuseInput(ValueScale, "v_scale");
  node.refuseInput(QueryNorm, "q_norm_weight");
  node.refuseInput(KeyNorm, "k_norm_weight");
  node.refuseInput(QueryLengths, "query_seqlens");
}

Heads GroupQuery::getHeads() {
  int64_t heads = countHeads(node, "num_heads");
  int64_t kvHeads = countHeads(node, "kv_num_heads");
  const Tensor &query = node.floats(Query, 3);
  if (node.has(Key) || node.has(Value))
    return splitAll(emit, {query, node.floats(Key), node.floats(Value)}, heads,
                    kvHeads);
  Size d = emit.divide(query.size(2), heads + 2 * kvHeads, "the packed width");
  return splitAll(
      emit, cutInThree(emit, query, {d * heads, d * kvHeads, d * kvHeads}),
      heads, kvHeads);
}

/// A call whose tokens are all there are is a prompt, padded at the right.
void GroupQuery::findSpans(const Size &batch, const Size &tokens) {
  Type i64 = emit.b.getI64Type();
  ends = emit.map(i64, emit.reshape(node.indices(LastKeys), batch),
                  [](Elements x) { return x[0].toI64() + 1; });
  starts = emit.map(i64, ends, [&](Elements x) {
    Expr end = x[0].toIndex(), all = emit.index(total);
    Expr count = emit.index(tokens), earlier = end - count;
    Expr start = select(equal(count, all), 0, earlier);
    Expr fits = (start >= 0) & (end >= 0);
    emit.require(fits & (end <= all),
                 "seqlens_k says {} keys, with {} new ones and a total of {}",
                 {end, count, all});
    Expr room = emit.index(node.has(PastKey) ? node[PastKey].size(2) : 0);
    emit.require(start <= room, "seqlens_k says {} past keys, but there are {}",
                 {start, room});
    return start.toI64();
  });
}

/// A prompt counts up from the very first of its `position_ids`.
Tensor GroupQuery::findPositions(const Size &tokens) {
  if (!node.has(Positions))
    return countFrom(emit, starts, tokens);
  const Tensor &ids = node.indices(Positions);
  Shape shape = {starts.size(0), tokens};
  emit.requireShape(ids, shape, "position_ids");
  return emit.compute(emit.b.getI64Type(), shape, Operand{ids, {0, 1}}, ids,
                      [&](Point point, Elements x) {
                        Expr zero = emit.index(0), all = emit.index(total);
                        Expr first = emit.read(ids, {zero, zero}).toI64();
                        Expr counted = first + point[1].toI64();
                        Expr isPrompt = equal(emit.index(tokens), all);
                        return select(isPrompt, counted, x[0].toI64());
                      });
}

void GroupQuery::rotate(Heads &heads) {
  Tensor positions = findPositions(heads.q.size(2));
  for (Tensor *tensor : {&heads.q, &heads.k})
    *tensor = rotateAt(emit, *tensor, node.floats(Cosines), node.floats(Sines),
                       positions, node.integer("rotary_interleaved", 0) != 0);
}

/// The cache grows to the total length, unless it has that room already.
Tensor GroupQuery::append(const Tensor &rows, Input past) {
  Shape shape = rows.shape;
  Tensors parts;
  shape[2] = 0;
  if (node.has(past)) {
    parts.push_back(node.floats(past, 4));
    shape[2] = node[past].size(2);
    emit.requireShape(node[past], shape, "a cache");
    requireSameType({rows, node[past]});
  }
  Expr room = emit.symbols.valueOf(shape[2]);
  shape[2] =
      emit.symbols.sizeOf(max(emit.symbols.valueOf(total), room)) - shape[2];
  parts.push_back(
      emit.compute(rows.element(), shape, {}, {}, [&](Point, Elements) {
        return constant(emit.scalars(), rows.element(), 0);
      }));
  Tensor cache = emit.refresh(emit.concat(parts, 2));
  mlir::Value newRows = emit.refresh(rows).value;
  return emit.withShape(AppendOp::create(emit.b, newRows, cache.value,
                                         emit.refresh(starts).value),
                        cache.shape);
}

Tensor GroupQuery::findVisibleKeys(const Shape &scores) {
  bool isCausal = node.integer("causal", 1) != 0;
  int64_t window = node.integer("local_window_size", -1);
  if (window != -1 && (window < 1 || !isCausal))
    refuse("'local_window_size' must be -1, or positive and with causality");
  auto isVisible = [&](Point point, Elements x) {
    Expr key = point[3], query = point[2] + x[0].toIndex();
    Expr visible = key < x[1].toIndex();
    if (isCausal)
      visible = (key <= query) & visible;
    if (window > 0)
      visible = (key > query - std::min(window, kMaxSize)) & visible;
    return visible;
  };
  return emit.compute(emit.b.getI1Type(), {scores[0], 1, scores[2], scores[3]},
                      {{starts, {0}}, {ends, {0}}}, {}, isVisible);
}

Tensor GroupQuery::getSinks(const Size &heads) {
  if (node.has(Sinks)) {
    emit.requireShape(node.floats(Sinks), heads, "head_sink");
    return emit.refresh(node[Sinks]);
  }
  // The default is -1.
  if (node.integer("smooth_softmax", 0) != 1)
    return {};
  return emit.compute(emit.b.getF32Type(), heads, {}, {}, [&](Point, Elements) {
    return f32Constant(emit.scalars(), 0);
  });
}

Tensors GroupQuery::run() {
  refuseExtensions();
  if (node.has(PastKey) != node.has(PastValue))
    refuse("past_key and past_value go together");
  Heads heads = getHeads();
  for (int64_t axis : {0, 2})
    for (const Tensor &other : {heads.k, heads.v})
      emit.symbols.requireEqual(heads.q.size(axis), other.size(axis),
                                "the batches and lengths of Q, K and V");
  if (node.has(PastKey))
    node.floats(PastKey, 4);
  total = node.size(Total);
  findSpans(heads.q.size(0), heads.q.size(2));
  if (node.integer("do_rotary", 0))
    rotate(heads);
  Tensor keys = append(heads.k, PastKey), values = append(heads.v, PastValue);
  emit.symbols.requireEqual(keys.size(2), values.size(2),
                            "the lengths of the two caches");

  Tensor seenKeys = emit.slice(keys, 2, {0, total});
  Scores scores(node, {heads.q, seenKeys, emit.slice(values, 2, {0, total})});
  scores.addBias(Bias);
  scores.mask(findVisibleKeys(scores.shape()));
  return {scores.attend(getSinks(heads.q.size(1))), keys, values};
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
      // `qk_norm_epsilon` belongs to inputs that are refused.
      {"com.microsoft.GroupQueryAttention", 17,
       [](const Node &node) { return GroupQuery(node).run(); },
       "causal do_rotary k_quant_type kv_cache_bit_width kv_num_heads "
       "local_window_size num_heads qk_norm_epsilon qk_output "
       "rotary_interleaved scale sliding_window_cache smooth_softmax softcap "
       "v_quant_type"},
  };
  return operators;
}

} // namespace attn::import
