// A batch of sequences of different lengths: sequence b has `lengths[b]` keys.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @lengths(%q: !heads, %k: !heads, %v: !heads,
    %lengths: tensor<?xi32>) -> !heads {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %batch = tensor.dim %q, %c0 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %real = tensor.generate %batch, %keys {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    %length = tensor.extract %lengths[%b] : tensor<?xi32>
    %key = arith.index_cast %j : index to i32
    %keep = arith.cmpi slt, %key, %length : i32
    tensor.yield %keep : i1
  } : tensor<?x1x1x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled where %real : !scores, tensor<?x1x1x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
