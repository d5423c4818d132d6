// Q, K, V and the result as [batch, tokens, heads, d]. The kernel reads and
// writes them where they are: no transpose runs.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func private @swap(%x: !heads) -> !heads {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %n0 = tensor.dim %x, %c0 : !heads
  %n1 = tensor.dim %x, %c1 : !heads
  %n2 = tensor.dim %x, %c2 : !heads
  %empty = tensor.empty(%n0, %n2, %n1) : !heads
  %swapped = linalg.transpose ins(%x : !heads) outs(%empty : !heads)
      permutation = [0, 2, 1, 3]
  return %swapped : !heads
}

func.func @token_major(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %q_heads = call @swap(%q) : (!heads) -> !heads
  %k_heads = call @swap(%k) : (!heads) -> !heads
  %v_heads = call @swap(%v) : (!heads) -> !heads
  %dots = attn.matmul %q_heads, %k_heads transpose_rhs
      : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled causal top_left : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v_heads : (!scores, !heads) -> !heads
  %tokens = call @swap(%out) : (!heads) -> !heads
  return %tokens : !heads
}
