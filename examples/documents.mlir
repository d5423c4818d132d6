// Packed documents: a token attends to the earlier tokens of its own document.
// `document` is [batch, tokens] and numbers the document of each token.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @documents(%q: !heads, %k: !heads, %v: !heads,
    %document: tensor<?x?xi32>) -> !heads {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %batch = tensor.dim %q, %c0 : !heads
  %queries = tensor.dim %q, %c2 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %same = tensor.generate %batch, %queries, %keys {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    %of_query = tensor.extract %document[%b, %i] : tensor<?x?xi32>
    %of_key = tensor.extract %document[%b, %j] : tensor<?x?xi32>
    %keep = arith.cmpi eq, %of_query, %of_key : i32
    tensor.yield %keep : i1
  } : tensor<?x1x?x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %past = attn.mask %scaled causal top_left : !scores
  %masked = attn.mask %past where %same : !scores, tensor<?x1x?x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
