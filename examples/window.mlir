// Sliding window: each token attends to the last `window` tokens,
// itself included.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @window(%q: !heads, %k: !heads, %v: !heads,
    %window: index) -> !heads {
  %c2 = arith.constant 2 : index
  %queries = tensor.dim %q, %c2 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %near = tensor.generate %queries, %keys {
  ^bb0(%i: index, %j: index):
    %distance = arith.subi %i, %j : index
    %keep = arith.cmpi slt, %distance, %window : index
    tensor.yield %keep : i1
  } : tensor<?x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %past = attn.mask %scaled causal top_left : !scores
  %masked = attn.mask %past where %near : !scores, tensor<?x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
