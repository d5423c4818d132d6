// Retention: GroupNorm((Q Kᵀ ⊙ D) V), with one γ for each head. It is written in
// quadratic time, and compiles to one kernel in linear time.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @retention(%q: !heads, %k: !heads, %v: !heads,
    %gamma: tensor<?xf64>) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %weights = attn.decay %scaled by %gamma causal top_left : !scores, tensor<?xf64>
  %sums = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  %out = attn.group_norm %sums axes [3] : !heads
  return %out : !heads
}
