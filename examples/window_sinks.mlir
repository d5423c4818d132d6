// A sliding window that also keeps the first `sinks` tokens in view.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @window_sinks(%q: !heads, %k: !heads, %v: !heads,
    %window: index, %sinks: index) -> !heads {
  %c2 = arith.constant 2 : index
  %queries = tensor.dim %q, %c2 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %kept = tensor.generate %queries, %keys {
  ^bb0(%i: index, %j: index):
    %distance = arith.subi %i, %j : index
    %near = arith.cmpi slt, %distance, %window : index
    %sink = arith.cmpi slt, %j, %sinks : index
    %keep = arith.ori %near, %sink : i1
    tensor.yield %keep : i1
  } : tensor<?x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %past = attn.mask %scaled causal top_left : !scores
  %masked = attn.mask %past where %kept : !scores, tensor<?x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
