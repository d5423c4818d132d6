// Prefix LM: every token sees the first `prefix` tokens; the rest are causal.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @prefix_lm(%q: !heads, %k: !heads, %v: !heads,
    %prefix: index) -> !heads {
  %c2 = arith.constant 2 : index
  %queries = tensor.dim %q, %c2 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %seen = tensor.generate %queries, %keys {
  ^bb0(%i: index, %j: index):
    %past = arith.cmpi sle, %j, %i : index
    %prompt = arith.cmpi slt, %j, %prefix : index
    %keep = arith.ori %past, %prompt : i1
    tensor.yield %keep : i1
  } : tensor<?x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled where %seen : !scores, tensor<?x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
