#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto q = input<f32, "tokens", 8>("q");
constexpr auto k = input<f32, "tokens", 8>("k");
constexpr auto weights = softmax(matmul(q, transpose(k)));
constexpr auto out = matmul(weights, stopGradient(q));

constexpr Graph alone("head", {q, k}, out);
constexpr Graph both("train", {q, k}, {{"weights", weights}, {"out", out}});
constexpr Gradient train(both, {k}, {out});

int main() { return emit(alone, train); }
