#include <attn/DSL.h>

using namespace attn::dsl;

constexpr auto x = input<f32, "tokens", 64>("x");

constexpr Graph stored = [] {
  auto step = scalar<f32>("step");
  auto blocks = quantizeSymmetric<Format::int4, f16, 32>(x);
  auto columns = quantizeAsymmetric<Format::uint8, f32, 2, 1>(x);
  return Graph("stored", {x, step},
               {{"int4", blocks.numbers},
                {"int4_scales", blocks.scales},
                {"uint8", dequantize<Format::uint8>(
                              columns.numbers, columns.scales, columns.zeros)},
                {"q8_0", quantize<Format::q8_0>(x)},
                {"e4m3", cast<f32>(quantize<Format::f8E4M3FN>(x, step))},
                {"e5m2", cast<f16>(cast<f8E5M2>(x))}});
}();

/// Pages of fp8 keys and 4-bit values, and a projection by q4_0 weights.
constexpr Graph served = [] {
  auto w = input<i8, 128, 36>("w");
  auto k = input<f8E4M3FN, "pages", 2, 8, 64>("k");
  auto kScale = input<f32, 2, 1, 1>("k_scale");
  auto v = input<i8, "pages", 2, 8, 32>("v");
  auto vScale = input<f16, "pages", 2, 8, 2>("v_scale");
  auto vZero = input<i8, "pages", 2, 8, 2>("v_zero");
  auto table = input<i32, 1, "slots">("table");
  auto queries = splitHeads<2>(linear(x, dequantize<Format::q4_0>(w)));
  auto rows = input<f8E4M3FN, 1, 2, 3, 64>("rows");
  auto keys = dequantize<Format::f8E4M3FN>(
      paged(append(k, rows, 6, table), table), kScale);
  auto values = paged(dequantize<Format::uint4>(v, vScale, vZero), table);
  auto weights = softmax(matmul(queries, transpose(keys)) / 8);
  return Graph("served", {x, w, k, kScale, v, vScale, vZero, table, rows},
               {{"out", matmul(weights, values)}});
}();

int main() { return emit(stored, served); }
