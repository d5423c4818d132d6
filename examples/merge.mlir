// Attention over two sets of keys, such as a shared prompt and each sequence's
// own tokens. Their log-sum-exps let the two results be merged exactly.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>
!rows = tensor<?x?x?xf32>

func.func private @attend(%q: !heads, %k: !heads, %v: !heads)
    -> (!heads, !rows) {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %lse = attn.logsumexp %scaled : !scores -> !rows
  %weights = attn.softmax %scaled : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out, %lse : !heads, !rows
}

func.func @merge(%q: !heads, %k: !heads, %v: !heads, %k2: !heads, %v2: !heads)
    -> (!heads {attn.name = "out"}, !rows {attn.name = "lse"}) {
  %first:2 = call @attend(%q, %k, %v)
      : (!heads, !heads, !heads) -> (!heads, !rows)
  %second:2 = call @attend(%q, %k2, %v2)
      : (!heads, !heads, !heads) -> (!heads, !rows)
  %out, %lse = attn.merge %first#0, %first#1, %second#0, %second#1
      : !heads, !rows
  return %out, %lse : !heads, !rows
}
