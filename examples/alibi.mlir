// ALiBi: each head lowers a score by its own slope times the distance
// to the key.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @alibi(%q: !heads, %k: !heads, %v: !heads,
    %slopes: tensor<?xf32>) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %biased = linalg.map ins(%scaled : !scores) outs(%scaled : !scores)
      (%score: f32, %unused: f32) {
    %h = linalg.index 1 : index
    %i = linalg.index 2 : index
    %j = linalg.index 3 : index
    %offset = arith.subi %j, %i : index
    %integer = arith.index_cast %offset : index to i32
    %real = arith.sitofp %integer : i32 to f32
    %slope = tensor.extract %slopes[%h] : tensor<?xf32>
    %bias = arith.mulf %slope, %real : f32
    %sum = arith.addf %score, %bias : f32
    linalg.yield %sum : f32
  }
  %masked = attn.mask %biased causal top_left : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}
