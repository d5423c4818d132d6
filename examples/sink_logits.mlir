// Learned sinks: each head has one more logit, which takes its share of every
// row's weight and has no value.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @sink_logits(%q: !heads, %k: !heads, %v: !heads,
    %sinks: tensor<?xf32>) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal top_left : !scores
  %weights = attn.softmax %masked sink %sinks : !scores, tensor<?xf32>
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
