// A decoder reads its encoder: the tokens of x attend to those of memory, which
// may be more or fewer. K and V are one product, and Q another.
!tokens = tensor<?x?x512xf32>
!weight = tensor<512x512xf32>
!bias = tensor<512xf32>
!heads = tensor<?x8x?x64xf32>
!scores = tensor<?x8x?x?xf32>

func.func @cross_attention(%x: !tokens, %memory: !tokens,
    %wq: !weight, %bq: !bias, %wk: !weight, %bk: !bias,
    %wv: !weight, %bv: !bias, %wo: !weight, %bo: !bias) -> !tokens {
  %xq = attn.linear %x, %wq, %bq : (!tokens, !weight, !bias) -> !tokens
  %xk = attn.linear %memory, %wk, %bk : (!tokens, !weight, !bias) -> !tokens
  %xv = attn.linear %memory, %wv, %bv : (!tokens, !weight, !bias) -> !tokens
  %q = attn.split_heads %xq into 8 : !tokens -> !heads
  %k = attn.split_heads %xk into 8 : !tokens -> !heads
  %v = attn.split_heads %xv into 8 : !tokens -> !heads

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %weights = attn.softmax %scaled : !scores
  %heads = attn.matmul %weights, %v : (!scores, !heads) -> !heads

  %joined = attn.concat_heads %heads : !heads -> !tokens
  %out = attn.linear %joined, %wo, %bo : (!tokens, !weight, !bias) -> !tokens
  return %out : !tokens
}
