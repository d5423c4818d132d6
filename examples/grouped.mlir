// Grouped-query attention: K and V have fewer heads than Q. The queries are the
// last tokens of the sequence, so the same graph serves prefill and decoding.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @grouped(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs grouped
      : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal bottom_right : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v grouped : (!scores, !heads) -> !heads
  return %out : !heads
}
