// T5's relative bias: `table` is [heads, buckets] and holds a learned bias for
// each bucket of distances. `buckets` has an odd size, 2 · reach + 1, and gives
// the bucket of key − query from −reach to reach. That read clamps its index, so
// keys further away share the outermost buckets.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @relative_bias(%q: !heads, %k: !heads, %v: !heads,
    %table: tensor<?x?xf32>, %buckets: tensor<?xi32>) -> !heads {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %places = tensor.dim %buckets, %c0 : tensor<?xi32>
  %reach = arith.divui %places, %c2 : index

  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %biased = linalg.map ins(%scaled : !scores) outs(%scaled : !scores)
      (%score: f32, %unused: f32) {
    %h = linalg.index 1 : index
    %i = linalg.index 2 : index
    %j = linalg.index 3 : index
    %offset = arith.subi %j, %i : index
    %place = arith.addi %offset, %reach : index
    %number = tensor.extract %buckets[%place] {attn.clamp} : tensor<?xi32>
    %bucket = arith.index_cast %number : i32 to index
    %bias = tensor.extract %table[%h, %bucket] : tensor<?x?xf32>
    %sum = arith.addf %score, %bias : f32
    linalg.yield %sum : f32
  }
  %weights = attn.softmax %biased : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
