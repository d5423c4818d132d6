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

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @mixed(%q: !x, %k: tensor<?x8xf16>, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, tensor<?x8xf16>) -> !s
  // expected-error @+2 {{a score matrix would be stored: Q, K and V differ in element type}}
  // expected-remark @+1 {{not fused: Q, K and V differ in element type}}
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

!x = tensor<?x257xf32>
!s = tensor<?x?xf32>
func.func @wide(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  // expected-error @+2 {{a score matrix would be stored: a GPU kernel takes widths of 1 to 256, and Q has 257}}
  // expected-remark @+1 {{not fused: a GPU kernel takes widths of 1 to 256, and Q has 257}}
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
func.func @symmetric(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %flipped = linalg.transpose ins(%dots : !s) outs(%dots : !s) permutation = [1, 0]
  %sum = arith.addf %dots, %flipped : !s
  // expected-error @+2 {{a score matrix would be stored: a score depends on the product of another query and key}}
  // expected-remark @+1 {{not fused: a score depends on the product of another query and key}}
  %p = attn.softmax %sum : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @row_statistic(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %rows = attn.logsumexp %dots : !s -> tensor<?xf32>
  %spread = linalg.broadcast ins(%rows : tensor<?xf32>) outs(%dots : !s) dimensions = [1]
  %shifted = arith.subf %dots, %spread : !s
  // expected-error @+2 {{a score matrix would be stored: the scores pass through}}
  // expected-remark @+1 {{not fused: the scores pass through 'attn.logsumexp', which is not elementwise}}
  %p = attn.softmax %shifted : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
func.func @squared_weights(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  // expected-error @+2 {{a score matrix would be stored: the weights are not the left side of an attn.matmul}}
  // expected-remark @+1 {{not fused: the weights are not the left side of an attn.matmul}}
  %p = attn.softmax %dots : !s
  %p2 = arith.mulf %p, %p : !s
  %out = attn.matmul %p2, %v : (!s, !x) -> !x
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
