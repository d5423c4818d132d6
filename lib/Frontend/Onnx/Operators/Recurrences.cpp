// LinearAttention and CausalConvWithState, of the standard and of ONNX Runtime.

#include "dialect/RecurrenceOps.h"
#include "lib/Frontend/Onnx/Node.h"

using namespace mlir;

namespace attn::import {

/// Heads and tokens change places.
static Tensor swapMiddle(Emitter &emit, const Tensor &tensor) {
  Loops order = loopRange(0, tensor.rank());
  std::swap(order[1], order[2]);
  return emit.transpose(tensor, order);
}

static const Tensor &withRank(const Node &node, size_t input, int64_t rank) {
  const Tensor &tensor = node.floats(input);
  if (tensor.rank() != rank)
    refuse("input {} must have {} dimensions, but has the shape {}", input,
           rank, node.emit.print(tensor.shape));
  return tensor;
}

static void requireShape(const Node &node, size_t input, ArrayRef<Size> shape,
                         StringRef name) {
  const Tensor &tensor = withRank(node, input, std::ssize(shape));
  for (auto [i, size] : llvm::enumerate(shape))
    node.emit.symbols.requireEqual(tensor.shape[i], size,
                                   "dimension " + Twine(i) + " of " + name +
                                       " and what it must be");
}

static int64_t positive(const Node &node, StringRef name,
                        std::optional<int64_t> otherwise = {}) {
  int64_t number = node.integer(name, otherwise);
  if (number < 1 || number > kMaxSize)
    refuse("'{}' must be from 1 to {}", name.str(), kMaxSize);
  return number;
}

static void requireDefault(const Node &node, StringRef name, int64_t usual) {
  if (node.integer(name, usual) != usual)
    refuse("only a '{}' of {} is supported", name.str(), usual);
}

//===----------------------------------------------------------------------===//
// LinearAttention
//===----------------------------------------------------------------------===//

namespace {
enum Input : uint8_t { Q, K, V, State, Decay, Beta };
} // namespace

/// An input of `[batch, tokens, heads · d]` as `[batch, heads, tokens, d]`.
static Tensor splitHeads(const Node &node, Input input, const Size &heads) {
  Emitter &emit = node.emit;
  Size width = emit.divide(withRank(node, input, 3).size(2), heads,
                           "the last size of input " + Twine(int(input)));
  const Size &batch = node[Q].size(0), &tokens = node[Q].size(1);
  requireShape(node, input, {batch, tokens, node[input].size(2)},
               "input " + std::to_string(input));
  return swapMiddle(emit, emit.reshape(emit.refresh(node[input]),
                                       {batch, tokens, heads, width}));
}

/// The state after each token is the result for queries that are the rows of
/// the identity.
static Tensor listStates(Emitter &emit, RecurrenceOp op, const Shape &state,
                         const Size &tokens) {
  Size batch = state[0], heads = state[1], rows = state[2], width = state[3];
  Type key = getElementTypeOrSelf(op.getKey());
  Tensor identity = emit.compute(
      key, {batch, heads * rows, tokens, rows}, {}, {},
      [&](Point point, Elements) {
        return equal(point[1] % emit.index(rows), point[3]).to(key);
      });
  Shape shape = {batch, heads * rows, tokens, width};
  auto copy = cast<RecurrenceOp>(emit.b.clone(*op));
  copy.getQueryMutable().assign(identity.value);
  copy.setGrouped(true);
  copy.setScale(APFloat(1.0));
  copy->getResult(0).setType(
      emit.typeOf(shape, getElementTypeOrSelf(op.getFinalState())));
  Tensor states = emit.reshape(emit.withShape(copy->getResult(0), shape),
                               {batch, heads, rows, tokens, width});
  return emit.transpose(states, {0, 3, 1, 2, 4});
}

static Tensors linearAttention(const Node &node) {
  Emitter &emit = node.emit;
  requireDefault(node, "state_window", 0);
  std::string rule = node.text("update_rule", "gated_delta");
  bool isGated = rule == "gated" || rule == "gated_delta";
  bool isDelta = rule == "delta" || rule == "gated_delta";
  if (!isGated && !isDelta && rule != "linear")
    refuse("there is no update_rule '{}'", rule);
  if ((isGated && !node.has(Decay)) || (isDelta && !node.has(Beta)))
    refuse("the update_rule '{}' needs {}", rule,
           isGated && !node.has(Decay) ? "a decay" : "a beta");
  int64_t queryHeads = positive(node, "q_num_heads");
  int64_t heads = positive(
      node, node.integer("v_num_heads", 0) ? "v_num_heads" : "kv_num_heads");
  if (std::max(queryHeads, heads) % std::min(queryHeads, heads) != 0)
    refuse("{} heads of queries do not fit {} of values", queryHeads, heads);

  Tensor q = splitHeads(node, Q, queryHeads), v = splitHeads(node, V, heads);
  std::optional<int64_t> width = emit.symbols.resolve(q.size(3)).asConstant();
  // ONNX Runtime lets K have fewer heads than its attribute says.
  Size keyHeads = positive(node, "kv_num_heads");
  if (auto all =
          emit.symbols.resolve(withRank(node, K, 3).size(2)).asConstant();
      all && width > 0 && *all >= *width && *all % *width == 0)
    keyHeads = *all / *width;
  Tensor k = splitHeads(node, K, keyHeads);
  emit.divide(heads, keyHeads, "the number of heads of values");
  emit.symbols.requireEqual(q.size(3), k.size(3), "the widths of Q and K");
  requireSameType({q, k, v});

  Size batch = q.size(0), tokens = q.size(2);
  Shape state = {batch, heads, q.size(3), v.size(3)};
  Tensor gate, beta, past;
  if (isGated) {
    gate = splitHeads(node, Decay, heads);
    gate = emit.within(gate, {batch, heads, tokens, q.size(3)});
  }
  if (isDelta) {
    requireShape(node, Beta, {batch, tokens, withRank(node, Beta, 3).size(2)},
                 "beta");
    beta = emit.within(swapMiddle(emit, emit.refresh(node[Beta])),
                       {batch, heads, tokens});
  }
  if (node.has(State)) {
    requireShape(node, State, state, "past_state");
    past = emit.refresh(node[State]);
  }
  double scale = node.real("scale", 0);
  if (scale == 0 && width) {
    scale = 1 / std::sqrt(std::max<int64_t>(*width, 1));
  } else if (scale == 0) {
    scale = 1;
    Type wide = widened(q.element());
    q = emit.map(wide, q, [&](Elements x) {
      return x[0].to(wide) / sqrt(emit.index(state[2]).to(wide));
    });
  }

  Shape out = {batch, std::max(queryHeads, heads), tokens, v.size(3)};
  auto op = RecurrenceOp::create(
      emit.b, emit.typeOf(out, v.element()),
      emit.typeOf(state, past.value ? past.element() : v.element()), q.value,
      k.value, v.value, gate.value, beta.value, past.value,
      /*sequences=*/Value(), APFloat(scale), isDelta,
      /*grouped=*/queryHeads > heads);
  Tensor rows = swapMiddle(emit, emit.withShape(op->getResult(0), out));
  Tensors results = {emit.reshape(rows, {batch, tokens, out[1] * out[3]}),
                     emit.withShape(op.getFinalState(), state)};
  if (node.wants(2))
    results.push_back(listStates(emit, op, state, tokens));
  return results;
}

//===----------------------------------------------------------------------===//
// CausalConvWithState
//===----------------------------------------------------------------------===//

static Tensors causalConv(const Node &node) {
  Emitter &emit = node.emit;
  requireDefault(node, "ndim", 1);
  requireDefault(node, "state_window", 0);
  std::string activation = node.text("activation", "none");
  if (!llvm::is_contained({"none", "silu", "swish"}, StringRef(activation)))
    refuse("there is no activation '{}'", activation);
  bool isLast = node.integer("channels_last", 0) != 0;
  const Tensor &given = isLast ? node.floats(0, 3) : withRank(node, 0, 3);
  // Channels that come last may have several dimensions.
  Size batch = given.size(0), tokens = given.size(isLast ? 1 : 2);
  Size channels =
      isLast ? product(ArrayRef(given.shape).drop_front(2)) : given.size(1);
  std::optional<int64_t> taps =
      emit.symbols.resolve(withRank(node, 1, 3).size(2)).asConstant();
  int64_t dilation = positive(node, "dilation", 1);
  if (!taps || *taps < 1 || *taps > kMaxSize / dilation)
    refuse("the weight must have a fixed number of taps, from 1 to {}",
           kMaxSize / dilation);
  requireShape(node, 1, {channels, 1, *taps}, "the weight");
  Tensor weight = emit.reshape(emit.refresh(node[1]), {channels, *taps});
  if (node.has(2))
    requireShape(node, 2, channels, "the bias");

  Size history = (*taps - 1) * dilation;
  Shape state = {batch, channels, history}, outer = given.shape;
  outer[isLast ? 1 : 2] = history;
  Tensor past;
  if (node.has(3)) {
    requireShape(node, 3, outer, "past_state");
    past = emit.refresh(node[3]);
    if (isLast)
      past = swapMiddle(emit, emit.reshape(past, {batch, history, channels}));
  }
  Tensor input = emit.refresh(given);
  if (isLast)
    input = emit.reshape(input, {batch, tokens, channels});
  Type element = input.element();
  Type sums = activation == "none" ? element : widened(element);
  auto op = CausalConvOp::create(
      emit.b, emit.typeOf(input.shape, sums), emit.typeOf(state, element),
      input.value, weight.value, node.has(2) ? node[2].value : Value(),
      past.value, /*sequences=*/Value(), dilation, isLast);

  Tensor out = emit.withShape(op->getResult(0), input.shape);
  if (activation != "none")
    out = emit.map(element, out, [&](Elements x) {
      return (x[0] / (1 + exp(-x[0]))).to(element);
    });
  Tensor next = emit.withShape(op.getFinalState(), state);
  if (!isLast)
    return {out, next};
  return {emit.reshape(out, given.shape),
          emit.reshape(swapMiddle(emit, next), outer)};
}

ArrayRef<Operator> getRecurrenceOperators() {
  static const Operator operators[] = {
      {"CausalConvWithState", 4, causalConv, "activation dilation"},
      {"com.microsoft.CausalConvWithState", 4, causalConv,
       "activation channels_last dilation ndim state_window"},
      {"LinearAttention", 6, linearAttention,
       "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"},
      {"com.microsoft.LinearAttention", 6, linearAttention,
       "chunk_size kv_num_heads q_num_heads scale state_window update_rule"},
  };
  return operators;
}

} // namespace attn::import
