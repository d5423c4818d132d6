// RUN: attn-opt %s --attn-find-recurrences | FileCheck %s

!x = tensor<64x16xf32>
!s = tensor<64x64xf32>

// The operands are the graph's own, and the running sum is gone.
// CHECK-LABEL: func.func @channels
// CHECK-SAME: (%[[Q:.*]]: {{.*}}, %[[K:.*]]: {{.*}}, %[[V:.*]]: {{.*}}, %[[G:.*]]: {{.*}})
// CHECK-NOT: attn.cumsum
// CHECK: attn.recurrence %[[Q]], %[[K]], %[[V]] gate %[[G]] {scale = 2.500000e-01
func.func @channels(%q: !x, %k: !x, %v: !x, %gate: !x) -> !x {
  %sums = attn.cumsum %gate along 0 : !x
  %kept = math.exp %sums : !x
  %early = arith.mulf %q, %kept : !x
  %late = arith.divf %k, %kept : !x
  %dots = attn.matmul %early, %late transpose_rhs : (!x, !x) -> !s
  %scores = attn.scale %dots by 0.25 : !s
  %zeros = arith.constant dense<0.0> : !s
  %causal = attn.mask %zeros causal bottom_right : !s
  %visible = math.exp %causal : !s
  %weights = arith.mulf %scores, %visible : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: func.func @along_the_channels
// CHECK: attn.matmul {{.*}}"a running sum does not run along the tokens"
func.func @along_the_channels(%q: !x, %k: !x, %v: !x, %gate: !x) -> !x {
  %products = attn.cumprod %gate along 1 : !x
  %early = arith.mulf %q, %products : !x
  %late = arith.divf %k, %products : !x
  %dots = attn.matmul %early, %late transpose_rhs : (!x, !x) -> !s
  %zeros = arith.constant dense<0.0> : !s
  %causal = attn.mask %zeros causal top_left : !s
  %visible = math.exp %causal : !s
  %weights = arith.mulf %dots, %visible : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: func.func @unmasked
// CHECK: attn.matmul {{.*}}"the mask is not just causal"
func.func @unmasked(%q: !x, %k: !x, %v: !x, %gate: !x) -> !x {
  %products = attn.cumprod %gate along 0 : !x
  %early = arith.mulf %q, %products : !x
  %late = arith.divf %k, %products : !x
  %dots = attn.matmul %early, %late transpose_rhs : (!x, !x) -> !s
  %out = attn.matmul %dots, %v : (!s, !x) -> !x
  return %out : !x
}
