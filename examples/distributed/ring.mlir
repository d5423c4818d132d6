// One turn of ring attention: attends to one more shard of keys, and merges the
// result into the total so far. The first query is `offset` tokens after the
// shard's first key.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>
!rows = tensor<?x?x?xf32>

func.func @step(%q: !heads, %k: !heads, %v: !heads, %offset: index,
    %total: !heads, %total_lse: !rows) -> (!heads, !rows) {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal offset %offset : !scores
  %weights = attn.softmax %masked : !scores
  %part = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  %part_lse = attn.logsumexp %masked : !scores -> !rows
  %out, %lse = attn.merge %total, %total_lse, %part, %part_lse : !heads, !rows
  return %out, %lse : !heads, !rows
}
