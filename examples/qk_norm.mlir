// Each head of Q and K passes through an RMS norm before it is rotated. Here
// the caller gives every token's position, and only half the channels rotate.
!tokens = tensor<?x?x256xf32>
!weight = tensor<256x256xf32>
!gain = tensor<64xf32>
!positions = tensor<?x?xi64>
!heads = tensor<?x4x?x64xf32>
!scores = tensor<?x4x?x?xf32>

func.func @qk_norm(%x: !tokens, %wq: !weight, %wk: !weight, %wv: !weight,
    %wo: !weight, %gq: !gain, %gk: !gain, %positions: !positions) -> !tokens {
  %xq = attn.linear %x, %wq : (!tokens, !weight) -> !tokens
  %xk = attn.linear %x, %wk : (!tokens, !weight) -> !tokens
  %xv = attn.linear %x, %wv : (!tokens, !weight) -> !tokens
  %plain_q = attn.split_heads %xq into 4 : !tokens -> !heads
  %plain_k = attn.split_heads %xk into 4 : !tokens -> !heads
  %v = attn.split_heads %xv into 4 : !tokens -> !heads
  %unit_q = attn.group_norm rms %plain_q axes [3] weight(%gq : !gain) : !heads
  %unit_k = attn.group_norm rms %plain_k axes [3] weight(%gk : !gain) : !heads
  %q = attn.rope %unit_q interleaved at(%positions : !positions) {width = 32}
      : !heads
  %k = attn.rope %unit_k interleaved at(%positions : !positions) {width = 32}
      : !heads

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal top_left : !scores
  %weights = attn.softmax %masked : !scores
  %heads = attn.matmul %weights, %v : (!scores, !heads) -> !heads

  %joined = attn.concat_heads %heads : !heads -> !tokens
  %out = attn.linear %joined, %wo : (!tokens, !weight) -> !tokens
  return %out : !tokens
}
