// A dense bias of [heads, queries, keys], which the whole batch shares.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @dense_bias(%q: !heads, %k: !heads, %v: !heads,
    %bias: tensor<?x?x?xf32>) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %spread = linalg.broadcast ins(%bias : tensor<?x?x?xf32>)
      outs(%scaled : !scores) dimensions = [0]
  %biased = arith.addf %scaled, %spread : !scores
  %weights = attn.softmax %biased : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
