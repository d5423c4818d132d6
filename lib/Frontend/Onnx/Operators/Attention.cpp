// Attention and FlexAttention, spelled with graph ops. They reach `attn-fuse`
// as any other attention does.

#include "dialect/AttnDialect.h"
#include "lib/Frontend/Onnx/Operators/Heads.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attn::import {

static constexpr int64_t kSwapHeadsAndTokens[] = {0, 2, 1, 3};

int64_t countHeads(const Node &node, StringRef name) {
  int64_t count = node.integer(name);
  if (count < 1 || count > kMaxSize)
    refuse("'{}' must be positive, and at most {}", name.str(), kMaxSize);
  return count;
}

Tensor splitHeads(Emitter &emit, const Tensor &tokens, const Size &count) {
  if (tokens.rank() != 3)
    refuse("it needs [batch, tokens, width], not {}", emit.print(tokens.shape));
  Size width = emit.divide(tokens.size(2), count, "the hidden size");
  return emit.transpose(
      emit.reshape(tokens, {tokens.size(0), tokens.size(1), count, width}),
      kSwapHeadsAndTokens);
}

Tensor joinHeads(Emitter &emit, const Tensor &heads) {
  return emit.reshape(
      emit.transpose(heads, kSwapHeadsAndTokens),
      {heads.size(0), heads.size(2), heads.size(1) * heads.size(3)});
}

/// An input as `[batch, heads, tokens, d]`. One of three dimensions has the
/// heads side by side, and an attribute says how many there are.
static Tensor splitHeads(const Node &node, size_t input, StringRef count) {
  const Tensor &tensor = node.floats(input);
  if (tensor.rank() != node[0].rank() || tensor.rank() < 3 || tensor.rank() > 4)
    refuse("input {} has the shape {}; the inputs must all have 3 dimensions "
           "or all have 4",
           input, node.emit.print(tensor.shape));
  return tensor.rank() == 4
             ? tensor
             : splitHeads(node.emit, tensor, countHeads(node, count));
}

namespace {

enum Input : uint8_t { Q, K, V, Mask, PastKey, PastValue, Lengths };

/// Applies all that hides keys to scores of `[batch, heads, queries, keys]`.
class Masker {
public:
  Masker(const Node &node, Tensor scores)
      : node(node), emit(node.emit), scores(std::move(scores)) {}

  Tensor run() {
    if (node.has(Mask))
      applyGivenMask();
    applyPositions();
    return scores;
  }

private:
  void apply(Value rule, AlignmentAttr alignment = {});
  Tensor padKeys(const Tensor &mask);
  void applyGivenMask();
  Tensor checkLengths();
  void applyPositions();

  const Node &node;
  Emitter &emit;
  Tensor scores;
};

} // namespace

void Masker::apply(Value rule, AlignmentAttr alignment) {
  scores = emit.refresh(scores);
  scores.value = MaskOp::create(emit.b, scores.value, rule, alignment);
}

/// Hides the keys that `mask` is too short for.
Tensor Masker::padKeys(const Tensor &mask) {
  Size given = mask.size(-1), keys = scores.size(-1);
  Expr length = emit.symbols.valueOf(given);
  emit.symbols.require(length <= emit.symbols.valueOf(keys),
                       "the mask covers {} keys, but there are {}",
                       {given, keys});
  Shape shape = mask.shape;
  shape.back() = keys;
  return emit.compute(
      mask.element(), shape, {}, mask, [&](Point point, Elements) {
        Expr element = emit.read(mask, point);
        return select(point.back() < emit.index(given), element,
                      mask.isBoolean() ? Term(0) : Term(-INFINITY));
      });
}

void Masker::applyGivenMask() {
  Tensor mask = node[Mask];
  if (!mask.isFloat() && !mask.isBoolean())
    mask = emit.convert(mask, scores.element());
  if (node.opset >= 24 && mask.rank() > 0 && mask.size(-1) != 1 &&
      mask.size(-1) != emit.symbols.resolve(scores.size(-1)))
    mask = padKeys(mask);
  apply(emit.within(mask, scores.shape).value);
}

Tensor Masker::checkLengths() {
  Tensor lengths = emit.within(node.indices(Lengths), scores.size(0));
  return emit.map(lengths.element(), lengths, [&](Elements x) {
    Expr length = x[0].toIndex(), keys = emit.index(scores.size(3));
    Expr isPositive = length >= 0;
    emit.require(isPositive & (length <= keys),
                 "nonpad_kv_seqlen holds {}, but there are {} keys",
                 {length, keys});
    return x[0];
  });
}

/// Causality, the window and the lengths.
void Masker::applyPositions() {
  int64_t left = node.integer("left_window_size", -1);
  int64_t right = node.integer("right_window_size", -1);
  if (std::min(left, right) < -1)
    refuse("a window's size must be -1 or more");
  if (node.integer("is_causal", 0))
    right = 0;
  Size past = node.has(PastKey) ? node[PastKey].size(2) : 0;
  if (left < 0 && right <= 0 && !node.has(Lengths)) {
    if (right == 0 && past == 0)
      apply({}, emit.b.getAttr<AlignmentAttr>(Alignment::TopLeft));
    else if (right == 0)
      apply(emit.symbols.valueOf(past));
    return;
  }

  Shape shape = {1, 1, scores.size(2), scores.size(3)};
  SmallVector<Operand, 1> lengths;
  if (node.has(Lengths)) {
    shape[0] = scores.size(0);
    lengths.push_back({checkLengths(), {0}});
  }
  auto isVisible = [&](Point point, Elements x) {
    Expr key = point[3], offset = emit.index(past);
    Expr visible = constant(emit.scalars(), emit.b.getI1Type(), 1);
    if (!x.empty()) {
      Expr length = x[0].toIndex();
      visible = key < length;
      offset = length - emit.index(scores.size(2));
    }
    Expr query = point[2] + offset;
    if (left >= 0)
      visible = (key >= query - std::min(left, kMaxSize)) & visible;
    if (right >= 0)
      visible = (key <= query + std::min(right, kMaxSize)) & visible;
    return visible;
  };
  apply(emit.compute(emit.b.getI1Type(), shape, lengths, {}, isVisible).value);
}

Tensor scaleDots(Emitter &emit, Tensor dots, std::optional<double> factor,
                 const Size &width) {
  Value computed;
  FloatAttr known;
  if (factor) {
    known = emit.b.getF64FloatAttr(*factor);
  } else if (auto number = emit.symbols.resolve(width).asConstant()) {
    known = emit.b.getF64FloatAttr(1 / std::sqrt(*number));
  } else {
    computed =
        1 / apply<math::SqrtOp>(emit.symbols.valueOf(width).to(dots.element()));
  }
  dots.value = ScaleOp::create(emit.b, dots.value, computed, known);
  return dots;
}

static Tensor scale(const Node &node, const Tensor &dots, const Size &width) {
  std::optional<double> factor;
  if (node.has("scale"))
    factor = node.real("scale", 0);
  return scaleDots(node.emit, dots, factor, width);
}

Tensor capScores(const Node &node, const Tensor &scores) {
  double cap = node.real("softcap", 0);
  if (!(cap > 0))
    return scores;
  return node.emit.map(scores.element(), scores, [&](Elements x) {
    return apply<math::TanhOp>(x[0] / cap) * cap;
  });
}

static Tensors attention(const Node &node) {
  Emitter &emit = node.emit;
  Tensor q = splitHeads(node, Q, "q_num_heads");
  Tensor k = splitHeads(node, K, "kv_num_heads");
  Tensor v = splitHeads(node, V, "kv_num_heads");
  requireSameType({q, k});
  if (node.has(PastKey) != node.has(PastValue) ||
      (node.has(PastKey) && node.has(Lengths)))
    refuse("past_key and past_value go together, and not with "
           "nonpad_kv_seqlen");
  if (node.has(PastKey)) {
    k = emit.concat({node.floats(PastKey, 4), k}, 2);
    v = emit.concat({node.floats(PastValue, 4), v}, 2);
  }
  emit.symbols.requireEqual(k.size(1), v.size(1), "the heads of K and V");
  emit.symbols.requireEqual(k.size(2), v.size(2), "the lengths of K and V");
  bool isGrouped =
      emit.symbols.resolve(q.size(1)) != emit.symbols.resolve(k.size(1));

  // A fused attention takes one type, and its softmax is never below f32.
  Type result = q.element();
  Type stored = result == v.element() ? result : widened(result);
  Type wide = widened(result);
  if (node.has("softmax_precision") &&
      node.elementType("softmax_precision").isF64())
    wide = emit.b.getF64Type();

  // What `qk_matmul_output_mode` chooses from.
  std::array<Tensor, 4> stages;
  Tensor query = emit.convert(q, stored);
  stages[0] = scale(node,
                    multiply(emit, query, emit.convert(k, stored), wide,
                             /*transposeRhs=*/true, isGrouped),
                    q.size(3));
  stages[1] = capScores(node, stages[0]);
  stages[2] = Masker(node, stages[1]).run();
  stages[3] = softmax(emit, stages[2]);
  Tensor out = multiply(emit, stages[3], emit.convert(v, stored), result,
                        /*transposeRhs=*/false, isGrouped);

  int64_t mode = node.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode >= std::ssize(stages))
    refuse("there is no qk_matmul_output_mode {}", mode);
  return {node[Q].rank() == 4 ? out : joinHeads(emit, out), k, v,
          emit.convert(stages[mode], result)};
}

/// The result of one of FlexAttention's graphs, if it has that one.
static Tensor modify(const Node &node, StringRef name, const Tensor &matrix) {
  if (!node.has(name))
    return matrix;
  Tensors results = node.call(name, matrix);
  if (results.size() != 1 || results[0].rank() != matrix.rank() ||
      !results[0].isFloat())
    refuse("'{}' must give one tensor like its input", name.str());
  for (auto [size, wanted] : llvm::zip(results[0].shape, matrix.shape))
    node.emit.symbols.requireEqual(size, wanted,
                                   "the sizes before and after '" + name + "'");
  return node.emit.refresh(results[0]);
}

static Tensors flexAttention(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &q = node.floats(Q), &k = node.floats(K), &v = node.floats(V);
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4)
    refuse("Q, K and V must have 4 dimensions");
  requireSameType({q, k, v});
  emit.symbols.requireEqual(k.size(1), v.size(1), "the heads of K and V");
  emit.symbols.requireEqual(k.size(2), v.size(2), "the lengths of K and V");
  bool isGrouped =
      emit.symbols.resolve(q.size(1)) != emit.symbols.resolve(k.size(1));
  Type precision = node.has("softmax_precision")
                       ? node.elementType("softmax_precision")
                       : widened(q.element());
  if (!isa<FloatType>(precision))
    refuse("softmax_precision must be a type of floats");
  Tensor dots = multiply(emit, q, k, widened(precision), /*transposeRhs=*/true,
                         isGrouped);
  Tensor scores = emit.convert(scale(node, dots, q.size(3)), precision);
  Tensor weights = softmax(emit, modify(node, "score_mod", scores));
  return {multiply(emit, modify(node, "prob_mod", weights), v, q.element(),
                   /*transposeRhs=*/false, isGrouped)};
}

ArrayRef<Operator> getAttentionOperators() {
  static const Operator operators[] = {
      {"Attention", 7, attention,
       "is_causal kv_num_heads left_window_size q_num_heads "
       "qk_matmul_output_mode right_window_size scale softcap "
       "softmax_precision"},
      {"ai.onnx.preview.FlexAttention", 3, flexAttention,
       "prob_mod scale score_mod softmax_precision"},
  };
  return operators;
}

} // namespace attn::import
