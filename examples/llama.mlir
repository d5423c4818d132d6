// A Llama-style layer: rotary positions, 8 heads that share 2 of K and V, and a
// cache that already holds `past` tokens. It serves a prompt and a single token
// alike. Pass each cache's memory as its result too, and it is updated in place.
!tokens = tensor<?x?x512xf32>
!narrow = tensor<?x?x128xf32>
!weight = tensor<512x512xf32>
!kv_weight = tensor<128x512xf32>
!heads = tensor<?x8x?x64xf32>
!kv = tensor<?x2x?x64xf32>
!scores = tensor<?x8x?x?xf32>

func.func @llama(%x: !tokens, %wq: !weight, %wk: !kv_weight, %wv: !kv_weight,
    %wo: !weight, %k_cache: !kv, %v_cache: !kv, %past: index)
    -> (!tokens {attn.name = "out"}, !kv {attn.name = "keys"},
        !kv {attn.name = "values"}) {
  %xq = attn.linear %x, %wq : (!tokens, !weight) -> !tokens
  %xk = attn.linear %x, %wk : (!tokens, !kv_weight) -> !narrow
  %xv = attn.linear %x, %wv : (!tokens, !kv_weight) -> !narrow
  %plain_q = attn.split_heads %xq into 8 : !tokens -> !heads
  %plain_k = attn.split_heads %xk into 2 : !narrow -> !kv
  %v = attn.split_heads %xv into 2 : !narrow -> !kv
  %q = attn.rope %plain_q half_split at(%past : index) {base = 5.0e5} : !heads
  %k = attn.rope %plain_k half_split at(%past : index) {base = 5.0e5} : !kv
  %keys = attn.append %k to %k_cache at(%past : index) : !kv, !kv
  %values = attn.append %v to %v_cache at(%past : index) : !kv, !kv

  // The mask also hides the part of the cache that is not filled yet.
  %dots = attn.matmul %q, %keys transpose_rhs grouped : (!heads, !kv) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal offset %past : !scores
  %weights = attn.softmax %masked : !scores
  %heads = attn.matmul %weights, %values grouped : (!scores, !kv) -> !heads

  %joined = attn.concat_heads %heads : !heads -> !tokens
  %out = attn.linear %joined, %wo : (!tokens, !weight) -> !tokens
  return %out, %keys, %values : !tokens, !kv, !kv
}
