// The layers of examples/*.mlir, in C++. Each graph has its twin's name.
#include <attn/DSL.h>

using namespace attn::dsl;

template <int64_t Width>
constexpr auto tokens(const char *name) {
  return input<f32, "batch", "tokens", Width>(name);
}

/// A projection with a weight of [out, in] and a bias.
struct Projection {
  constexpr Projection(const char *weight, const char *bias)
      : w(input<f32, 512, 512>(weight)), b(input<f32, 512>(bias)) {}
  constexpr auto operator()(const auto &x) const { return linear(x, w, b); }

  Tensor<f32, 512, 512> w;
  Tensor<f32, 512> b;
};

constexpr auto x = tokens<512>("x");
constexpr auto memory = input<f32, "batch", "source", 512>("memory");
constexpr auto past = scalar<idx>("past");
constexpr Projection q("wq", "bq"), k("wk", "bk"), v("wv", "bv"), o("wo", "bo");

constexpr auto multiHead(const auto &target, const auto &source) {
  auto scores =
      matmul(splitHeads<8>(q(target)), transpose(splitHeads<8>(k(source)))) / 8;
  return o(concatHeads(matmul(softmax(scores), splitHeads<8>(v(source)))));
}

constexpr Graph selfAttention("multi_head",
                              {x, q.w, q.b, k.w, k.b, v.w, v.b, o.w, o.b},
                              multiHead(x, x));
constexpr Graph crossAttention("cross_attention",
                               {x, memory, q.w, q.b, k.w, k.b, v.w, v.b, o.w,
                                o.b},
                               multiHead(x, memory));

constexpr Graph singleHead = [] {
  auto wq = input<f32, 64, 512>("wq"), wk = input<f32, 64, 512>("wk");
  auto wv = input<f32, 64, 512>("wv");
  auto weights = softmax(matmul(linear(x, wq), transpose(linear(x, wk))) / 8);
  return Graph("single_head", {x, wq, wk, wv},
               {{"out", matmul(weights, linear(x, wv))}, {"weights", weights}});
}();

constexpr Graph llama = [] {
  auto wk = input<f32, 128, 512>("wk"), wv = input<f32, 128, 512>("wv");
  auto kCache = input<f32, "batch", 2, "capacity", 64>("k_cache");
  auto vCache = input<f32, "batch", 2, "capacity", 64>("v_cache");
  auto rotate = [](const auto &heads) {
    return rope(heads, halfSplit.withBase(5e5), past);
  };
  auto queries = rotate(splitHeads<8>(linear(x, q.w)));
  auto keys = append(kCache, rotate(splitHeads<2>(linear(x, wk))), past);
  auto values = append(vCache, splitHeads<2>(linear(x, wv)), past);
  auto scores =
      mask(matmul(queries, transpose(keys), grouped) / 8, causal.offset(past));
  auto out = linear(concatHeads(matmul(softmax(scores), values, grouped)), o.w);
  return Graph("llama", {x, q.w, wk, wv, o.w, kCache, vCache, past},
               {{"out", out}, {"keys", keys}, {"values", values}});
}();

constexpr Graph quantizedCache = [] {
  auto q = input<f32, "batch", "heads", "tokens", 64>("q");
  auto newK = input<f32, "batch", "shared", "tokens", 64>("new_k");
  auto newV = input<f32, "batch", "shared", "tokens", 64>("new_v");
  auto k = input<i8, "batch", "shared", "capacity", 64>("k");
  auto v = input<i8, "batch", "shared", "capacity", 64>("v");
  auto kScale = input<f32, "batch", "shared", "capacity", 1>("k_scale");
  auto vScale = input<f32, "batch", "shared", "capacity", 1>("v_scale");
  auto store = [](const auto &numbers, const auto &scales, const auto &rows) {
    auto own = quantizeSymmetric<Format::int8, f32, 0>(rows);
    return Scaled{append(numbers, own.numbers, past),
                  append(scales, own.scales, past)};
  };
  auto load = [](const auto &cache) {
    return dequantize<Format::int8>(cache.numbers, cache.scales);
  };
  auto keys = store(k, kScale, newK);
  auto values = store(v, vScale, newV);
  auto scores =
      mask(matmul(q, transpose(load(keys)), grouped) / 8, causal.offset(past));
  return Graph("quantized_cache", {q, newK, newV, k, kScale, v, vScale, past},
               {{"out", matmul(softmax(scores), load(values), grouped)},
                {"keys", keys.numbers},
                {"key_scales", keys.scales},
                {"values", values.numbers},
                {"value_scales", values.scales}});
}();

constexpr Graph qkNorm = [] {
  auto x = tokens<256>("x");
  auto wq = input<f32, 256, 256>("wq"), wk = input<f32, 256, 256>("wk");
  auto wv = input<f32, 256, 256>("wv"), wo = input<f32, 256, 256>("wo");
  auto gq = input<f32, 64>("gq"), gk = input<f32, 64>("gk");
  auto positions = input<i64, "batch", "tokens">("positions");
  auto prepare = [&](const auto &weight, const auto &gain) {
    return rope(rmsNorm(splitHeads<4>(linear(x, weight)), {}, gain),
                interleaved.withWidth(32), positions);
  };
  auto scores = matmul(prepare(wq, gq), transpose(prepare(wk, gk))) / 8;
  auto heads = matmul(softmax(mask(scores, causal.topLeft)),
                      splitHeads<4>(linear(x, wv)));
  return Graph("qk_norm", {x, wq, wk, wv, wo, gq, gk, positions},
               linear(concatHeads(heads), wo));
}();

constexpr Graph retention = [] {
  auto q = input<f32, "batch", "heads", "tokens", 64>("q");
  auto k = input<f32, "batch", "heads", "tokens", 64>("k");
  auto v = input<f32, "batch", "heads", "tokens", 64>("v");
  auto gamma = input<f64, "heads">("gamma");
  auto weights = decay(matmul(q, transpose(k)) / 8, gamma, causal.topLeft);
  return Graph("retention", {q, k, v, gamma}, groupNorm(matmul(weights, v)));
}();

constexpr Graph retentionLayer = [] {
  auto x = tokens<256>("x");
  auto state = input<f32, "batch", 4, 64, 128>("state");
  auto wq = input<f32, 256, 256>("wq"), wk = input<f32, 256, 256>("wk");
  auto wv = input<f32, 512, 256>("wv"), wg = input<f32, 512, 256>("wg");
  auto weight = input<f32, 512>("weight"), bias = input<f32, 512>("bias");
  auto wo = input<f32, 256, 512>("wo");
  auto gamma =
      constant<f64>(std::array{0.96875, 0.984375, 0.9921875, 0.99609375});

  auto q = rope(splitHeads<4>(linear(x, wq)), interleaved, past);
  auto k = rope(splitHeads<4>(linear(x, wk)), interleaved, past) / 8;
  auto v = splitHeads<4>(linear(x, wv));
  auto heads =
      matmul(decay(matmul(q, transpose(k)), gamma, causal.topLeft), v) +
      readState(q, state, gamma);
  auto gated =
      elementwise([](auto y, auto gate) { return gate / (1 + exp(-gate)) * y; },
                  groupNorm(concatHeads(heads), {.groups = 4}, weight, bias),
                  linear(x, wg));
  return Graph("retention_layer",
               {x, state, past, wq, wk, wv, wg, weight, bias, wo},
               {linear(gated, wo), updateState(k, v, gamma, state)});
}();

int main() {
  return emit(selfAttention, crossAttention, singleHead, llama, quantizedCache,
              qkNorm, retention, retentionLayer);
}
