// The variants of examples/*.mlir, in C++. Each graph has its twin's name.
#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto q = input<f32, "batch", "heads", "queries", 64>("q");
constexpr auto k = input<f32, "batch", "heads", "keys", 64>("k");
constexpr auto v = input<f32, "batch", "heads", "keys", 64>("v");

constexpr auto scores = matmul(q, transpose(k)) / 8;
constexpr auto past = mask(scores, causal.topLeft);

constexpr auto attend(const auto &logits) { return matmul(softmax(logits), v); }

// Masks are comparisons of coordinates, scalars and tensors' elements.

constexpr auto window = scalar<idx>("window");
constexpr auto sinks = scalar<idx>("sinks");
constexpr auto prefix = scalar<idx>("prefix");
constexpr auto keep = input<boolean, "batch", 1, 1, "keys">("keep");
constexpr auto lengths = input<i32, "batch">("lengths");
constexpr auto document = input<i32, "batch", "tokens">("document");
constexpr auto blocks = input<boolean, "rows", "columns">("blocks");

constexpr Graph causalGraph("causal", {q, k, v}, attend(past));
constexpr Graph windowGraph("window", {q, k, v, window},
                            attend(mask(past, query - key < window)));
constexpr Graph
    windowSinks("window_sinks", {q, k, v, window, sinks},
                attend(mask(past, query - key < window || key < sinks)));
constexpr Graph prefixLm("prefix_lm", {q, k, v, prefix},
                         attend(mask(scores, key <= query || key < prefix)));
constexpr Graph padding("padding", {q, k, v, keep}, attend(mask(scores, keep)));
constexpr Graph
    lengthsGraph("lengths", {q, k, v, lengths},
                 attend(mask(scores, cast<i32>(key) < lengths(batch))));
constexpr Graph documents("documents", {q, k, v, document},
                          attend(mask(past, document(batch, query) ==
                                                document(batch, key))));
constexpr Graph
    blockSparse("block_sparse", {q, k, v, blocks},
                attend(mask(scores, blocks(query / 128, key / 128))));

// Scores are arithmetic on the same things.

constexpr auto slopes = input<f32, "heads">("slopes");
constexpr auto bias = input<f32, "heads", "queries", "keys">("bias");
constexpr auto table = input<f32, "heads", "buckets">("table");
constexpr auto buckets = input<i32, "distances">("buckets");
constexpr auto logits = input<f32, "heads">("sinks");

constexpr Graph
    alibi("alibi", {q, k, v, slopes},
          attend(mask(scores + slopes(head) * cast<i32>(key - query),
                      causal.topLeft)));
constexpr Graph softcap("softcap", {q, k, v},
                        attend(mask(30 * tanh(scores / 30), causal.topLeft)));
constexpr Graph denseBias("dense_bias", {q, k, v, bias}, attend(scores + bias));
constexpr auto bucket = buckets.clamped(key - query + size<0>(buckets) / 2);
constexpr Graph relativeBias("relative_bias", {q, k, v, table, buckets},
                             attend(scores + table(head, bucket)));
constexpr Graph sinkLogits("sink_logits", {q, k, v, logits},
                           matmul(softmax(past, logits), v));

// Serving: fewer heads of K and V, pages, another layout, and merging.

constexpr Graph groupedGraph = [] {
  auto k = input<f32, "batch", "groups", "keys", 64>("k");
  auto v = input<f32, "batch", "groups", "keys", 64>("v");
  auto seen = mask(matmul(q, transpose(k), grouped) / 8, causal.bottomRight);
  return Graph("grouped", {q, k, v}, matmul(softmax(seen), v, grouped));
}();

constexpr Graph pagedGraph = [] {
  auto kCache = input<f32, "pages", "groups", "page", 64>("k_cache");
  auto vCache = input<f32, "pages", "groups", "page", 64>("v_cache");
  auto pages = input<i32, "batch", "slots">("pages");
  auto seen = mask(matmul(q, transpose(paged(kCache, pages)), grouped) / 8,
                   key - query + size<"queries">(q) <= lengths(batch));
  return Graph("paged", {q, kCache, vCache, pages, lengths},
               matmul(softmax(seen), paged(vCache, pages), grouped));
}();

constexpr Graph tokenMajor = [] {
  auto q = input<f32, "batch", "queries", "heads", 64>("q");
  auto k = input<f32, "batch", "keys", "heads", 64>("k");
  auto v = input<f32, "batch", "keys", "heads", 64>("v");
  auto swap = [](const auto &x) { return transpose<1, 2>(x); };
  auto seen = mask(matmul(swap(q), transpose(swap(k))) / 8, causal.topLeft);
  return Graph("token_major", {q, k, v}, swap(matmul(softmax(seen), swap(v))));
}();

constexpr Graph mergeGraph = [] {
  auto k2 = input<f32, "batch", "heads", "more", 64>("k2");
  auto v2 = input<f32, "batch", "heads", "more", 64>("v2");
  auto part = [](const auto &k, const auto &v) {
    auto scores = matmul(q, transpose(k)) / 8;
    return Partial{matmul(softmax(scores), v), logSumExp(scores)};
  };
  auto [out, lse] = merge(part(k, v), part(k2, v2));
  return Graph("merge", {q, k, v, k2, v2}, {{"out", out}, {"lse", lse}});
}();

int main() {
  return emit(causalGraph, windowGraph, windowSinks, prefixLm, padding,
              lengthsGraph, documents, blockSparse, alibi, softcap, denseBias,
              relativeBias, sinkLogits, groupedGraph, pagedGraph, tokenMajor,
              mergeGraph);
}
