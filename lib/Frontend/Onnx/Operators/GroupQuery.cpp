// GroupQueryAttention, whose sequences each have their own length.

#include "dialect/Marks.h"
#include "lib/Frontend/Onnx/Operators/Scores.h"

using namespace mlir;

namespace attn::import {
namespace {

enum Input : uint8_t {
  Query,
  Key,
  Values,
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

/// How the cache of K or of V stores its rows.
class Storage {
public:
  Storage(const Node &node, Input past, Input scale, StringRef kind,
          const Tensor &rows);

  /// The past as it is stored.
  const Tensor &getPast() const { return past; }
  Tensor store(const Tensor &rows) const;
  Tensor restore(const Tensor &words) const;
  /// `words`, in the type that the model has for them.
  Tensor declare(const Tensor &words) const;

private:
  void chooseFormat(const Node &node, const Tensor &given);
  Expr getZero() const;

  Emitter &emit;
  Type element;
  Size width;
  Tensor past;
  const Format *declared = nullptr;
  /// Null if the rows are stored as they are.
  const Format *format = nullptr;
  Operand scale;
};

/// A range of each sequence's rows, from its first new one to its end.
struct Spans {
  Tensor starts, ends;
};

class GroupQuery {
public:
  explicit GroupQuery(const Node &node) : node(node), emit(node.emit) {}

  Tensors run();

private:
  void readAttributes();
  Heads getTokens();
  Tensors checkSpans(const Tensor &lastKeys);
  void findSpans();
  Tensor findPositions();
  Tensor prepare(const Tensor &input, int64_t count, Input norm,
                 StringRef epsilon);
  Expr countResident(Expr length);
  Spans findSpansInWindow();
  Tensor append(const Tensor &rows, const Tensor &past, const Tensor &starts);
  Tensor evict(const Tensor &staged, const Spans &inWindow);
  Tensor findVisibleKeys(const Shape &scores, const Spans &visible);
  Tensor getSinks();

  const Node &node;
  Emitter &emit;
  int64_t heads = 0, kvHeads = 0, window = -1;
  bool isCausal = true;
  /// Whether the cache holds only the last rows.
  bool slides = false;
  /// `room` is the length of the past.
  Size batch, tokens, total, room;
  Spans spans;
};

} // namespace

void Storage::chooseFormat(const Node &node, const Tensor &given) {
  int64_t bits = node.integer("kv_cache_bit_width", 0);
  if (given.isUnsigned && bits == 4)
    format = &Format::get(DataType::UInt4);
  else if (given.format && given.format->isFloat() && bits != 4)
    format = given.format;
  else if (!given.format && given.element().isInteger(8) && bits != 4)
    format = &Format::get(DataType::Int8);
  if (!format || (bits != 0 && bits != format->bits))
    refuse(
        "a quantised cache holds 8 bits in INT8 or in floats, or 4 in UINT8, "
        "as 'kv_cache_bit_width' says");
}

Storage::Storage(const Node &node, Input cache, Input factor, StringRef kind,
                 const Tensor &rows)
    : emit(node.emit), element(rows.element()), width(rows.size(3)),
      past(node.optional(cache)) {
  std::string mode = node.text(kind, "NONE");
  if (mode == "NONE") {
    if (node.has(factor))
      refuse("a scale needs a '{}'", kind.str());
    if (past.value)
      requireSameType({rows, past});
    return;
  }
  if (mode == "PER_TENSOR")
    scale = {emit.reshape(node.floats(factor), {}), {}};
  else if (mode == "PER_CHANNEL")
    scale = {emit.reshape(node.floats(factor), {rows.size(1), width}), {1, 3}};
  else
    refuse("'{}' must be NONE, PER_TENSOR or PER_CHANNEL", kind.str());
  chooseFormat(node, node[cache]);
  declared = past.findPacking();
  if (declared)
    past = emit.pack(past);
}

/// Numbers of 4 bits are signed, but stored from 0 up.
Expr Storage::getZero() const {
  return f32Constant(emit.scalars(), format->bits == 4 ? 8 : 0);
}

Tensor Storage::store(const Tensor &rows) const {
  if (!format)
    return rows;
  Tensor numbers = emit.compute(format->heldType(emit.b), rows.shape,
                                {{rows, loopRange(0, 4)}, scale}, {},
                                [&](Point, Elements x) {
                                  Expr number = x[0].toF32();
                                  number = number / x[1].toF32();
                                  return format->roundHeld(number, getZero());
                                })
                       .holding(*format);
  return numbers.findPacking() ? emit.pack(numbers) : numbers;
}

Tensor Storage::restore(const Tensor &words) const {
  if (!format)
    return words;
  Shape shape = words.shape;
  shape.back() = width;
  return emit.compute(
      element, shape,
      {{emit.unpack(words, *format, shape), loopRange(0, 4)}, scale}, {},
      [&](Point, Elements x) {
        Expr number = x[0].toF32();
        if (format->bits == 4)
          number = number - getZero();
        return (number * x[1].toF32()).to(element);
      });
}

Tensor Storage::declare(const Tensor &words) const {
  return declared ? emit.unpack(words, *declared, words.shape) : words;
}

void GroupQuery::readAttributes() {
  node.requireDefault("qk_output", 0);
  heads = countHeads(node, "num_heads");
  kvHeads = countHeads(node, "kv_num_heads");
  isCausal = node.integer("causal", 1) != 0;
  window = std::min(node.integer("local_window_size", -1), kMaxSize);
  slides = node.integer("sliding_window_cache", 0) != 0;
  if (window != -1 && (window < 1 || !isCausal))
    refuse("'local_window_size' must be -1, or positive and with causality");
  if (node.has(PastKey) != node.has(PastValue))
    refuse("past_key and past_value go together");
  if (node.has(QueryNorm) != node.has(KeyNorm))
    refuse("q_norm_weight and k_norm_weight go together");
  if (node.has(QueryLengths) && (!isCausal || !node.has(PastKey)))
    refuse("query_seqlens needs causality and a past");
  if (slides && (window < 1 || !node.has(PastKey) || node.has(Bias)))
    refuse("'sliding_window_cache' needs a window and a past, and takes no "
           "attention_bias");
  for (Input past : {PastKey, PastValue})
    if (node.has(past) && node[past].rank() != 4)
      refuse("a cache must have 4 dimensions, not the shape {}",
             emit.print(node[past].shape));
}

/// With their heads side by side.
Heads GroupQuery::getTokens() {
  const Tensor &query = node.floats(Query, 3);
  if (node.has(Key) || node.has(Values))
    return {query, node.floats(Key, 3), node.floats(Values, 3)};
  Size d = emit.divide(query.size(2), heads + 2 * kvHeads, "the packed width");
  return cutInThree(emit, query, {d * heads, d * kvHeads, d * kvHeads});
}

/// Gives the starts, the ends, and a minimum that stands for the past's length.
/// A call whose tokens are all there are is a prompt, padded at the right.
Tensors GroupQuery::checkSpans(const Tensor &lastKeys) {
  Type i64 = emit.b.getI64Type();
  Value own = emit.symbols.valueOf(room);
  Value least = arith::MinSIOp::create(emit.prologue, own, own);
  Tensors given = {emit.map(i64, emit.reshape(lastKeys, batch),
                            [](Elements x) { return x[0].toI64() + 1; })};
  if (node.has(QueryLengths))
    given.push_back(emit.reshape(node.indices(QueryLengths), batch));
  Tensor starts = emit.map(i64, given, [&](Elements x) {
    Expr end = x[0].toIndex(), all = emit.index(total);
    Expr padded = emit.index(tokens);
    Expr count = x.size() > 1 ? x[1].toIndex() : padded, start = end - count;
    if (x.size() == 1)
      start = select(equal(count, all), 0, start);
    Expr fits = start >= 0;
    for (Expr holds : {end >= 0, end <= all, count >= 0, count <= padded})
      fits = fits & holds;
    emit.require(fits,
                 "seqlens_k says {} keys, with {} new ones and a total of {}",
                 {end, count, all});
    if (!slides) {
      Expr past(emit.scalars(), least), isThere = start <= past;
      emit.require(isThere, "seqlens_k says {} past keys, but there are {}",
                   {start, past});
      fits = fits & isThere;
    }
    // A GPU runs on after a failed check. No cache has such rows.
    return select(fits, start, -kMaxSize).toI64();
  });
  return {starts, given[0], {.value = least}};
}

/// One check serves all the layers, with the shortest of their pasts.
void GroupQuery::findSpans() {
  const Tensor &lastKeys = node.indices(LastKeys);
  Symbols &symbols = emit.symbols;
  if (lastKeys.known) {
    // Such a check is made in the prologue, at once.
    Tensors own = checkSpans(lastKeys);
    spans = {own[0], own[1]};
    return;
  }
  emit.reshape(lastKeys, batch);
  Tensors found = emit.share(slides ? "spans of a window" : "spans",
                             {lastKeys.value, node.optional(QueryLengths).value,
                              symbols.valueOf(total), symbols.valueOf(tokens)},
                             [&] { return checkSpans(lastKeys); });
  spans = {emit.refresh(found[0]), emit.refresh(found[1])};
  Operation *least = found[2].value.getDefiningOp();
  Expr own = symbols.valueOf(room);
  least->setOperand(1, min(Expr(emit.prologue, least->getOperand(1)), own));
  least->moveBefore(&*emit.prologue.getInsertionPoint());
}

/// A prompt counts up from the very first of its `position_ids`.
Tensor GroupQuery::findPositions() {
  if (!node.has(Positions))
    return countFrom(emit, spans.starts, tokens);
  const Tensor &ids = node.indices(Positions);
  Shape shape = {batch, tokens};
  emit.requireShape(ids, shape, "position_ids");
  if (node.has(QueryLengths))
    return emit.refresh(ids);
  return emit.compute(emit.b.getI64Type(), shape, Operand{ids, {0, 1}}, ids,
                      [&](Point point, Elements x) {
                        Expr zero = emit.index(0), all = emit.index(total);
                        Expr first = emit.read(ids, {zero, zero}).toI64();
                        Expr counted = first + point[1].toI64();
                        Expr isPrompt = equal(emit.index(tokens), all);
                        return select(isPrompt, counted, x[0].toI64());
                      });
}

/// The heads of Q or K, normalised and rotated as the node says.
Tensor GroupQuery::prepare(const Tensor &input, int64_t count, Input norm,
                           StringRef epsilon) {
  Tensor result = input;
  if (node.has(norm)) {
    result = splitHeads(emit, input, count);
    emit.requireShape(node.floats(norm), result.size(3), "a norm's weight");
    result =
        normalizeRows(emit, result, emit.refresh(node[norm]), {},
                      node.real(epsilon, node.real("qk_norm_epsilon", 1e-6F)),
                      /*isRms=*/true);
  }
  if (node.integer("do_rotary", 0)) {
    Tensors positions =
        emit.share("positions of new rows",
                   {spans.starts.value, node.optional(Positions).value},
                   [&]() -> Tensors { return {findPositions()}; });
    result =
        rotateAt(emit, result, count, node.floats(Cosines), node.floats(Sines),
                 positions[0], node.integer("rotary_interleaved", 0) != 0);
  }
  return node.has(norm) ? result : splitHeads(emit, result, count);
}

/// How many of `length` rows a sliding cache holds. When it is full, it drops
/// all that the window no longer needs.
Expr GroupQuery::countResident(Expr length) {
  Expr capacity = emit.index(room);
  Expr step = max(capacity - window + 1, 1);
  return length - ceilDiv(max(length - capacity, 0), step) * step;
}

/// The spans among the rows that a sliding cache has, with the new ones behind.
Spans GroupQuery::findSpansInWindow() {
  emit.symbols.require(emit.symbols.valueOf(room) >= window,
                       "a cache of {} rows cannot hold a window of {}",
                       {room, window});
  Type i64 = emit.b.getI64Type();
  Tensor starts = emit.map(i64, spans.starts, [&](Elements x) {
    return countResident(x[0].toIndex()).toI64();
  });
  return {starts, emit.map(i64, {starts, spans.starts, spans.ends},
                           [](Elements x) { return x[0] + (x[2] - x[1]); })};
}

/// The cache grows to the total length, unless it has that room already.
Tensor GroupQuery::append(const Tensor &rows, const Tensor &past,
                          const Tensor &starts) {
  Shape shape = rows.shape;
  shape[2] = room;
  Tensors parts;
  if (past.value) {
    emit.requireShape(past, shape, "a cache");
    parts.push_back(past);
  }
  Expr own = emit.symbols.valueOf(room);
  shape[2] =
      slides
          ? tokens
          : emit.symbols.sizeOf(max(emit.symbols.valueOf(total), own)) - room;
  parts.push_back(
      emit.compute(rows.element(), shape, {}, {}, [&](Point, Elements) {
        return constant(emit.scalars(), rows.element(), 0);
      }));
  Tensor cache = emit.refresh(emit.concat(parts, 2));
  Value newRows = emit.refresh(rows).value;
  auto op = AppendOp::create(emit.b, newRows, cache.value,
                             emit.refresh(starts).value);
  // Only padding can lie beyond what `checkSpans` has seen to.
  if (!node.has(QueryLengths))
    op->setAttr(kClampAttr, emit.b.getUnitAttr());
  return emit.withShape(op, cache.shape);
}

Tensor GroupQuery::evict(const Tensor &staged, const Spans &inWindow) {
  Shape shape = staged.shape;
  shape[2] = room;
  return emit.compute(staged.element(), shape,
                      {{inWindow.ends, {0}}, {spans.ends, {0}}}, staged,
                      [&](Point point, Elements x) {
                        Exprs at(point);
                        at[2] = at[2] + x[0].toIndex();
                        at[2] = at[2] - countResident(x[1].toIndex());
                        return emit.read(staged, at);
                      });
}

Tensor GroupQuery::findVisibleKeys(const Shape &scores, const Spans &visible) {
  auto isVisible = [&](Point point, Elements x) {
    Expr key = point[3], query = point[2] + x[0].toIndex();
    Expr isSeen = key < x[1].toIndex();
    if (isCausal)
      isSeen = (key <= query) & isSeen;
    if (window > 0)
      isSeen = (key > query - window) & isSeen;
    return isSeen;
  };
  return emit.compute(emit.b.getI1Type(), {scores[0], 1, scores[2], scores[3]},
                      {{visible.starts, {0}}, {visible.ends, {0}}}, {},
                      isVisible);
}

Tensor GroupQuery::getSinks() {
  if (node.has(Sinks)) {
    emit.requireShape(node.floats(Sinks), Size(heads), "head_sink");
    return emit.refresh(node[Sinks]);
  }
  // The default is -1.
  if (node.integer("smooth_softmax", 0) != 1)
    return {};
  return emit.compute(
      emit.b.getF32Type(), Size(heads), {}, {},
      [&](Point, Elements) { return f32Constant(emit.scalars(), 0); });
}

Tensors GroupQuery::run() {
  readAttributes();
  auto [q, k, v] = getTokens();
  for (int64_t axis : {0, 1})
    for (const Tensor &other : {k, v})
      emit.symbols.requireEqual(q.size(axis), other.size(axis),
                                "the batches and lengths of Q, K and V");
  batch = q.size(0);
  tokens = q.size(1);
  total = node.size(Total);
  room = node.has(PastKey) ? node[PastKey].size(2) : 0;
  findSpans();
  q = prepare(emit.refresh(q), heads, QueryNorm, "q_norm_epsilon");
  k = prepare(emit.refresh(k), kvHeads, KeyNorm, "k_norm_epsilon");
  v = splitHeads(emit, v, kvHeads);

  Spans inCache = slides ? findSpansInWindow() : spans;
  Tensors results(1);
  auto update = [&](const Tensor &rows, Input past, Input scale,
                    StringRef kind) {
    Storage storage(node, past, scale, kind, rows);
    Tensor all = append(storage.store(rows), storage.getPast(), inCache.starts);
    results.push_back(storage.declare(slides ? evict(all, inCache) : all));
    return storage.restore(slides ? all : emit.slice(all, 2, {0, total}));
  };
  k = update(k, PastKey, KeyScale, "k_quant_type");
  v = update(v, PastValue, ValueScale, "v_quant_type");

  Scores scores(node, {q, k, v});
  scores.addBias(Bias);
  scores.mask(findVisibleKeys(scores.shape(), inCache));
  results[0] = scores.attend(getSinks());
  return results;
}

Tensors groupQueryAttention(const Node &node) { return GroupQuery(node).run(); }

} // namespace attn::import
