// Gated linear attention, as the quadratic formula and as a recurrence.

#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto q = input<f32, "batch", 4, "tokens", 32>("q");
constexpr auto k = input<f32, "batch", 4, "tokens", 32>("k");
constexpr auto v = input<f32, "batch", 4, "tokens", 64>("v");
constexpr auto gate = input<f32, "batch", 4, "tokens", 1>("gate");

// Mamba-2's formula, which the compiler runs in linear time.
constexpr Graph quadratic = [] {
  auto sums = cumsum<-2>(gate);
  auto scores = matmul(q, transpose(k)) * exp(sums - transpose(sums));
  return Graph("quadratic", {q, k, v, gate},
               matmul(where(key <= query, scores, 0), v));
}();

// A Gated DeltaNet layer between its projections, which carries two states.
constexpr Graph gatedDelta = [] {
  auto x = input<f32, "batch", "tokens", 512>("x");
  auto taps = input<f32, 512, 4>("taps");
  auto beta = input<f32, "batch", 4, "tokens">("beta");
  auto z = input<f32, "batch", "tokens", 256>("z");
  auto history = input<f32, "batch", 512, 3>("history");
  auto state = input<f32, "batch", 4, 64, 64>("state");

  auto toUnitLength = [](const auto &y) {
    return rmsNorm(splitHeads<2>(y), {.epsilon = 1e-8}) * 0.125;
  };
  auto sums = causalConv(x, taps, none, history);
  auto mixed = sums.output / (1 + exp(-sums.output));
  auto heads = recurrence(toUnitLength(slice<-1, 0, 128>(mixed)),
                          toUnitLength(slice<-1, 128, 128>(mixed)),
                          splitHeads<4>(slice<-1, 256, 256>(mixed)),
                          {.delta = true, .scale = 0.125}, gate, beta, state);
  auto out = concatHeads(rmsNorm(heads.output, {.epsilon = 1e-6})) * z;
  return Graph("gated_delta", {x, taps, gate, beta, z, history, state},
               {out, sums.state, heads.state});
}();

int main() { return emit(quadratic, gatedDelta); }
