// A step of decoding, or a prompt, with a cache of int8 that already holds `past`
// tokens. Each token of each head has its own scale. Pass the memory of the four
// caches as their results too, and only the new rows are written.
!heads = tensor<?x?x?x64xf32>
!numbers = tensor<?x?x?x64xi8>
!scales = tensor<?x?x?x1xf32>
!scores = tensor<?x?x?x?xf32>

func.func @quantized_cache(%q: !heads, %new_k: !heads, %new_v: !heads,
    %k: !numbers, %k_scale: !scales, %v: !numbers, %v_scale: !scales, %past: index)
    -> (!heads {attn.name = "out"},
        !numbers {attn.name = "keys"}, !scales {attn.name = "key_scales"},
        !numbers {attn.name = "values"}, !scales {attn.name = "value_scales"}) {
  %k_rows, %k_steps = attn.quantize int8 %new_k symmetric block [0]
      : (!heads) -> (!numbers, !scales)
  %v_rows, %v_steps = attn.quantize int8 %new_v symmetric block [0]
      : (!heads) -> (!numbers, !scales)
  %keys = attn.append %k_rows to %k at(%past : index) : !numbers, !numbers
  %key_scales = attn.append %k_steps to %k_scale at(%past : index) : !scales, !scales
  %values = attn.append %v_rows to %v at(%past : index) : !numbers, !numbers
  %value_scales = attn.append %v_steps to %v_scale at(%past : index) : !scales, !scales

  // These two are never stored: the attention computes them as it loads them.
  %all_k = attn.dequantize int8 %keys scale %key_scales : (!numbers, !scales) -> !heads
  %all_v = attn.dequantize int8 %values scale %value_scales : (!numbers, !scales) -> !heads

  %dots = attn.matmul %q, %all_k transpose_rhs grouped : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal offset %past : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %all_v grouped : (!scores, !heads) -> !heads
  return %out, %keys, %key_scales, %values, %value_scales
      : !heads, !numbers, !scales, !numbers, !scales
}
