// Sliding-window attention. The build runs this program to get the graph.
#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto q = input<f32, "batch", "heads", "tokens", 64>("q");
constexpr auto k = input<f32, "batch", "heads", "tokens", 64>("k");
constexpr auto v = input<f32, "batch", "heads", "tokens", 64>("v");
constexpr auto window = scalar<idx>("window");

constexpr auto scores = mask(matmul(q, transpose(k)) / 8, causal);
constexpr auto out = matmul(softmax(mask(scores, query - key < window)), v);

constexpr Graph attend("attend", {q, k, v, window}, out);
int main() { return emit(attend); }
