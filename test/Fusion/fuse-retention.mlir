// RUN: attn-opt %s --attn-fuse-retention | FileCheck %s

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>

// CHECK-LABEL: @decayed
// CHECK-NOT: attn.matmul
// CHECK: attn.linear_attention ins(%arg0, %arg1, %arg2
func.func @decayed(%q: !x, %k: !x, %v: !x, %gamma: f32) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %decayed = attn.decay %dots by %gamma causal top_left : !s, f32
  %out = attn.matmul %decayed, %v : (!s, !x) -> !x
  return %out : !x
}

// Any other D is left for attn-fuse-attention, with the reason.
// CHECK-LABEL: @dense
// CHECK-NOT: attn.linear_attention
// CHECK: attn.matmul {{.*}}attn.not_fused = ["no_recurrence", "{{.+}}"]
func.func @dense(%q: !x, %k: !x, %v: !x, %d: !s) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %decayed = arith.mulf %dots, %d : !s
  %out = attn.matmul %decayed, %v : (!s, !x) -> !x
  return %out : !x
}
