// BERT's encoder, with weights of their own for each layer.
#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto x = input<f32, "batch", "tokens", 16>("x");

template <int64_t Out = 16, int64_t In = 16>
constexpr auto weight(const char *name, int layer) {
  return input<f32, Out, In>(name, layer);
}

template <int64_t Size = 16>
constexpr auto row(const char *name, int layer) {
  return input<f32, Size>(name, layer);
}

constexpr auto encode(const auto &x, int i) {
  auto q = splitHeads<2>(linear(x, weight("wq", i), row("bq", i)));
  auto k = splitHeads<2>(linear(x, weight("wk", i), row("bk", i)));
  auto v = splitHeads<2>(linear(x, weight("wv", i), row("bv", i)));
  auto heads = matmul(softmax(matmul(q, transpose(k)) / 3), v);
  auto y =
      groupNorm(x + linear(concatHeads(heads), weight("wo", i), row("bo", i)),
                {}, row("g1", i), row("s1", i));
  auto up = linear(y, weight<32>("w1", i), row<32>("b1", i));
  auto active = 0.5 * up * (1 + erf(up * 0.7071067811865476));
  return groupNorm(y + linear(active, weight<16, 32>("w2", i), row("b2", i)),
                   {}, row("g2", i), row("s2", i));
}

template <int Layers>
constexpr auto kEncoded = [] {
  auto y = x;
  for (int i = 0; i < Layers; ++i)
    y = encode(y, i);
  return y;
}();

template <int... I>
constexpr Graph encoder(const char *name, std::integer_sequence<int, I...>) {
  return Graph(name,
               {x, weight("wq", I)..., row("bq", I)..., weight("wk", I)...,
                row("bk", I)..., weight("wv", I)..., row("bv", I)...,
                weight("wo", I)..., row("bo", I)..., row("g1", I)...,
                row("s1", I)..., weight<32>("w1", I)..., row<32>("b1", I)...,
                weight<16, 32>("w2", I)..., row("b2", I)..., row("g2", I)...,
                row("s2", I)...},
               kEncoded<sizeof...(I)>);
}

constexpr Graph deep = encoder("deep", std::make_integer_sequence<int, 48>());
constexpr Graph shallow =
    encoder("shallow", std::make_integer_sequence<int, 3>());

int main() { return emit(deep, shallow); }
