!heads = tensor<?x8xf64>
!scores = tensor<?x?xf64>

func.func @unfused(%q: !heads {attn.name = "</b>\22 & \\N"}, %k: !heads) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %weights = attn.softmax %dots : !scores
  %out = attn.matmul %weights, %k : (!scores, !heads) -> !heads
  return %out : !heads
}
