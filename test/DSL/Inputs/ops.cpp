// What the examples leave out. ops.test holds the same formulas in NumPy.
#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto x = input<f32, "rows", 8>("x");
constexpr auto column = input<f32, "rows", 1>("column");
constexpr auto n = input<i32, 8>("n");
constexpr auto factor = scalar<f32>("factor");
constexpr auto w = input<f32, 8, 4>("w");

constexpr auto keep = input<boolean, 1, 1, "rows">("keep");
constexpr auto kind = input<i8, 8>("kind");

constexpr auto heads = splitHeads<2>(x);
constexpr auto scores = matmul(heads, transpose(heads));

constexpr Graph ops(
    "ops", {x, column, n, factor, w, keep, kind},
    {{"broadcast", (x - column) / (2 + abs(column)) * factor},
     {"functions", sqrt(exp(-x)) + pow(2.0, sin(x)) + maximum(floor(x), 0)},
     {"chosen", where(x > 0 && !(x >= 1), x, -infinity)},
     {"integers", cast<i64>(n % 3 - n / 2) * (key - 4) / 3},
     {"coordinates", x + 0.5 * query + (key - 5) / 2 + n.clamped(key + 2)},
     {"flags", (n != 2) == (3 <= n)},
     {"halves", cast<f32>(cast<f16>(cast<bf16>(cast<f32>(cast<i8>(n)))))},
     {"joined", slice<0, 1, 3>(concat<-1>(x, column))},
     {"projected",
      linear(x, transpose(w), constant<f32>(std::array{1, 2, 3, 4}))},
     {"rotated",
      rope(heads, halfSplit, 3, constant<f32>(std::array{1.0, 1e-2}))},
     {"biased", softmax(mask(mask(scores, causal), -0.25 * abs(query - key)))},
     {"dropped", dropout(x, 0.25, 7)},
     {"padded", softmax(mask(scores, keep &&key <= query))},
     {"sloped", scores + (cast<f32>(keep) - query) * 2},
     {"small", where(kind(key) < 128 && kind(key) != 255, x, 0)},
     {"whole", floor(cast<f32>(n) * 41 / 41)},
     {"state", updateState(heads, heads, 0.5)},
     {"decayed", decay(scores, 0.5)},
     {"normed",
      groupNorm<1, 0>(x, {.groups = 2, .epsilon = 1}, none, column)}});

// 2^60 paths lead from the result to the input.
constexpr Graph shared = [] {
  auto y = x;
  for (int i = 0; i < 60; ++i)
    y = y + y;
  return Graph("shared", {x}, y);
}();

constexpr auto odd = input<f16, "a \"b\"">("x $0 \\ \"\n");
constexpr Graph names("@r \"", {odd}, {{"# \"", odd * 2}});

constexpr Graph unfused = [] {
  auto q = input<f64, "tokens", 4>("q");
  auto weights = softmax(matmul(q, transpose(q))); // The error is here.
  return Graph("unfused", {q}, matmul(weights, q));
}();

// Nothing here is a constant, so all of it lies on the stack.
static Graph makeAlibi() {
  auto q = input<f32, "heads", "tokens", 4>("q");
  auto slopes = input<f32, "heads">("slopes");
  auto scores = matmul(q, transpose(q)) / 8 + slopes(head) * (key - query);
  return {"alibi", {q, slopes}, matmul(softmax(mask(scores, causal)), q)};
}

int main() { return emit(ops, shared, names, unfused, makeAlibi()); }
