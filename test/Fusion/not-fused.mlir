// RUN: attn-opt %s --split-input-file --verify-diagnostics \
// RUN:   --attn-set-target=target=sm_80 --attn-fuse=require-fusion

!x = tensor<?x8xf64>
!s = tensor<?x?xf64>
func.func @double(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  // expected-error @+2 {{a score matrix would be stored: fused kernels compute in f32}}
  // expected-remark @+1 {{not fused: fused kernels compute in f32}}
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x?xf32>
!s = tensor<?x?xf32>
func.func @dynamic_width(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  // expected-error @+2 {{a score matrix would be stored: a GPU kernel needs the width of Q to be static}}
  // expected-remark @+1 {{not fused: a GPU kernel needs the width of Q to be static}}
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x577xf32>
!s = tensor<?x?xf32>
func.func @wide(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  // expected-error @+2 {{a score matrix would be stored: a GPU kernel takes widths of 1 to 576, and Q has 577}}
  // expected-remark @+1 {{not fused: a GPU kernel takes widths of 1 to 576, and Q has 577}}
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @no_product(%q: !x, %k: tensor<4x4xf32>, %v: !x) -> !x {
  %dots = tensor.cast %k : tensor<4x4xf32> to !s
  // expected-error @+2 {{a score matrix would be stored: no chain of elementwise ops leads from an attn.matmul}}
  // expected-remark @+1 {{not fused: no chain of elementwise ops leads from an attn.matmul}}
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @skewed(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %sum = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>],
                         iterator_types = ["parallel", "parallel"]} outs(%dots : !s) {
  ^bb0(%own: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %at = arith.minsi %i, %j : index
    %other = tensor.extract %dots[%i, %at] : !s
    %0 = arith.addf %other, %own : f32
    linalg.yield %0 : f32
  } -> !s
  // expected-error @+2 {{a score matrix would be stored: a score depends on the product of another query and key}}
  // expected-remark @+1 {{not fused: a score depends on the product of another query and key}}
  %p = attn.softmax %sum : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @scores_used_twice(%q: !x, %k: !x, %v: !x) -> (!x, tensor<2x2xf32>) {
  // expected-error @+1 {{a score matrix would be stored: 'tensor.extract_slice' needs all of it}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  // expected-remark @+1 {{fused into one attention}}
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  %corner = tensor.extract_slice %dots[0, 0] [2, 2] [1, 1] : !s to tensor<2x2xf32>
  return %out, %corner : !x, tensor<2x2xf32>
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @patched(%q: !x, %k: !x, %v: !x, %at: index, %score: f32) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %patched = tensor.insert %score into %dots[%at, %at] : !s
  %sum = arith.addf %dots, %patched : !s
  // expected-error @+2 {{a score matrix would be stored: the scores pass through}}
  // expected-remark @+1 {{not fused: the scores pass through 'tensor.insert', which is not elementwise}}
  %p = attn.softmax %sum : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!s = tensor<?x?xf32>
func.func @weights_on_the_right(%q: !s, %k: !s, %v: !s) -> !s {
  %dots = attn.matmul %q, %k transpose_rhs : (!s, !s) -> !s
  // expected-error @+2 {{a score matrix would be stored: the weights are not the left side of an attn.matmul}}
  // expected-remark @+1 {{not fused: the weights are not the left side of an attn.matmul}}
  %p = attn.softmax %dots : !s
  %out = attn.matmul %v, %p : (!s, !s) -> !s
  return %out : !s
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @hard(%q: !x, %k: !x, %v: !x, %low: tensor<?xf32>) -> !x {
  // expected-error @+2 {{a score matrix would be stored: the scores are compared with one of themselves}}
  // expected-remark @+1 {{not fused: the scores are compared with one of themselves}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %top = linalg.reduce {arith.maximumf} ins(%dots : !s) outs(%low : tensor<?xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%top : tensor<?xf32>) outs(%dots : !s) dimensions = [1]
  %wins = arith.cmpf oeq, %dots, %spread : !s
  %weights = arith.uitofp %wins : tensor<?x?xi1> to !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}
