!x = tensor<?x?x16xf32>
!s = tensor<?x?x?xf32>
!w = tensor<16x16xf32>
!stack = tensor<?x16x16xf32>

func.func @layers(%x: !x, %weights: !stack) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = tensor.dim %weights, %c0 : !stack
  %last = scf.for %layer = %c0 to %count step %c1 iter_args(%h = %x) -> !x {
    %w = tensor.extract_slice %weights[%layer, 0, 0] [1, 16, 16] [1, 1, 1] : !stack to !w
    %q = attn.linear %h, %w : (!x, !w) -> !x
    %dots = attn.matmul %q, %h transpose_rhs : (!x, !x) -> !s
    %seen = attn.mask %dots causal top_left : !s
    %p = attn.softmax %seen : !s
    %out = attn.matmul %p, %h : (!s, !x) -> !x
    %sum = arith.addf %h, %out : !x
    %next = attn.group_norm rms %sum axes [2] : !x
    scf.yield %next : !x
  }
  return %last : !x
}

// Each step's attention reads all of the tensor that it replaces, and the two tensors trade places.
func.func @trade(%x: !x, %steps: index) -> (!x, !x) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %last:2 = scf.for %step = %c0 to %steps step %c1 iter_args(%a = %x, %b = %x) -> (!x, !x) {
    %dots = attn.matmul %a, %b transpose_rhs : (!x, !x) -> !s
    %p = attn.softmax %dots : !s
    %out = attn.matmul %p, %a : (!s, !x) -> !x
    scf.yield %out, %a : !x, !x
  }
  return %last#0, %last#1 : !x, !x
}

func.func @grows(%x: !x, %steps: index) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %last = scf.for %step = %c0 to %steps step %c1 iter_args(%h = %x) -> !x {
    %longer = tensor.concat dim(1) %h, %x : (!x, !x) -> !x
    scf.yield %longer : !x
  }
  return %last : !x
}

// As exporters write it, with a fixed number of layers.
!m = tensor<7x16xf32>
!t = tensor<7x7xf32>
func.func @linalg(%x: !m, %weights: tensor<3x16x16xf32>) -> !m {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %zeros = arith.constant dense<0.0> : !m
  %square = arith.constant dense<0.0> : !t
  %last = scf.for %layer = %c0 to %c3 step %c1 iter_args(%h = %x) -> !m {
    %w = tensor.extract_slice %weights[%layer, 0, 0] [1, 16, 16] [1, 1, 1] : tensor<3x16x16xf32> to !w
    %q = linalg.matmul ins(%h, %w : !m, !w) outs(%zeros : !m) -> !m
    %empty = tensor.empty() : tensor<16x7xf32>
    %k = linalg.transpose ins(%h : !m) outs(%empty : tensor<16x7xf32>) permutation = [1, 0]
    %dots = linalg.matmul ins(%q, %k : !m, tensor<16x7xf32>) outs(%square : !t) -> !t
    %p = linalg.softmax dimension(1) ins(%dots : !t) outs(%square : !t) -> !t
    %out = linalg.matmul ins(%p, %h : !t, !m) outs(%zeros : !m) -> !m
    scf.yield %out : !m
  }
  return %last : !m
}
