// RUN: attn-opt %s --attn-require-fusion --split-input-file --verify-diagnostics

!s = tensor<?x?xf32>
func.func @returned(%q: !s, %k: !s) -> !s {
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!s, !s) -> !s
  %p = attn.softmax %dots : !s
  return %p : !s
}

// -----

!s = tensor<?x?xf32>
func.func @with_a_reason(%scores: !s, %v: !s) -> !s {
  // expected-error @+1 {{a score matrix would be stored: the scores pass through 'tensor.pad', which}}
  %p = attn.softmax %scores {attn.not_fused = ["not_elementwise", "tensor.pad"]} : !s
  %out = attn.matmul %p, %v : (!s, !s) -> !s
  return %out : !s
}

// -----

!s = tensor<?x?xf32>
func.func @without_one(%q: !s, %k: !s) -> !s {
  // expected-error @+1 {{a score matrix would be stored: 'tensor.concat' needs all of it}}
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!s, !s) -> !s
  %bent = math.tanh %dots : !s
  %out = tensor.concat dim(0) %bent, %q : (!s, !s) -> !s
  return %out : !s
}

// -----

!x = tensor<2x?x8xf32>
!s = tensor<2x?x?xf32>
func.func @not_recognised(%q: !x, %k: !x, %v: !x) -> !x {
  // expected-error @+1 {{a score matrix would be stored: 'attn.matmul' needs all of it}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %twice = attn.matmul %dots, %dots : (!s, !s) -> !s
  %out = attn.matmul %twice, %v : (!s, !x) -> !x
  return %out : !x
}
