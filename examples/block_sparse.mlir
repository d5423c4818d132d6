// Block sparsity: `blocks` says which blocks of 128 queries and 128 keys exist.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @block_sparse(%q: !heads, %k: !heads, %v: !heads,
    %blocks: tensor<?x?xi1>) -> !heads {
  %c2 = arith.constant 2 : index
  %queries = tensor.dim %q, %c2 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %size = arith.constant 128 : index
  %present = tensor.generate %queries, %keys {
  ^bb0(%i: index, %j: index):
    %row = arith.divui %i, %size : index
    %column = arith.divui %j, %size : index
    %keep = tensor.extract %blocks[%row, %column] : tensor<?x?xi1>
    tensor.yield %keep : i1
  } : tensor<?x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled where %present : !scores, tensor<?x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
