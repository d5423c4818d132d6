// Softcap: 30 · tanh(score / 30) keeps every score between −30 and 30.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @softcap(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %shrunk = attn.scale %scaled by 0.033333333333333333 : !scores
  %squashed = math.tanh %shrunk : !scores
  %capped = attn.scale %squashed by 30.0 : !scores
  %masked = attn.mask %capped causal top_left : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
