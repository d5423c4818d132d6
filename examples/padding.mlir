// Key padding: `keep` is false for the keys of each sequence that are padding.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @padding(%q: !heads, %k: !heads, %v: !heads,
    %keep: tensor<?x1x1x?xi1>) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled where %keep : !scores, tensor<?x1x1x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
