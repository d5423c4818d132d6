// One head that also returns its weights, such as for a plot. The output still
// comes from a fused kernel; the weights are computed in their own buffer.
!tokens = tensor<?x?x512xf32>
!weight = tensor<64x512xf32>
!head = tensor<?x?x64xf32>
!scores = tensor<?x?x?xf32>

func.func @single_head(%x: !tokens, %wq: !weight, %wk: !weight, %wv: !weight)
    -> (!head {attn.name = "out"}, !scores {attn.name = "weights"}) {
  %q = attn.linear %x, %wq : (!tokens, !weight) -> !head
  %k = attn.linear %x, %wk : (!tokens, !weight) -> !head
  %v = attn.linear %x, %wv : (!tokens, !weight) -> !head
  %dots = attn.matmul %q, %k transpose_rhs : (!head, !head) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %weights = attn.softmax %scaled : !scores
  %out = attn.matmul %weights, %v : (!scores, !head) -> !head
  return %out, %weights : !head, !scores
}
