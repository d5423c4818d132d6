// The base layer of the Transformer: width 512, and 8 heads of 64. Weights are
// [out, in], as in PyTorch. Q, K and V have one input, so they are one product.
!tokens = tensor<?x?x512xf32>
!weight = tensor<512x512xf32>
!bias = tensor<512xf32>
!heads = tensor<?x8x?x64xf32>
!scores = tensor<?x8x?x?xf32>

func.func @multi_head(%x: !tokens,
    %wq: !weight, %bq: !bias, %wk: !weight, %bk: !bias,
    %wv: !weight, %bv: !bias, %wo: !weight, %bo: !bias) -> !tokens {
  %xq = attn.linear %x, %wq, %bq : (!tokens, !weight, !bias) -> !tokens
  %xk = attn.linear %x, %wk, %bk : (!tokens, !weight, !bias) -> !tokens
  %xv = attn.linear %x, %wv, %bv : (!tokens, !weight, !bias) -> !tokens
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
