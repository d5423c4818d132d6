!x = tensor<512x64xf32>
!s = tensor<512x512xf32>
func.func @two_products(%q: !x, %k: !x, %v: !x) -> !x {
  %first = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %second = attn.matmul %k, %v transpose_rhs : (!x, !x) -> !s
  %scores = arith.mulf %first, %second : !s
  %causal = tensor.generate {
  ^bb0(%i: index, %j: index):
    %sees = arith.cmpi sle, %j, %i : index
    tensor.yield %sees : i1
  } : tensor<512x512xi1>
  %low = arith.constant dense<-1.0e9> : !s
  %masked = arith.select %causal, %scores, %low : tensor<512x512xi1>, !s
  %weights = attn.softmax %masked : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}
