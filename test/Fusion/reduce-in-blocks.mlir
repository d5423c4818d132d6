// RUN: attn-opt %s --attn-reduce-in-blocks | FileCheck %s

!x = tensor<4x?x8xf32>
!s = tensor<4x?x?xf32>
!mean = tensor<?x?xf32>

// CHECK-LABEL: @over_heads
// CHECK-NOT: attn.softmax
// CHECK: scf.for {{.*}} step %c96
// CHECK: %[[QUERIES:.*]] = tensor.extract_slice %arg0
// CHECK: attn.matmul %[[QUERIES]], %arg1
// CHECK: attn.softmax {{.*}} {attn.block}
func.func @over_heads(%q: !x, %k: !x, %start: !mean) -> !mean {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %p = attn.softmax %dots {attn.scores} : !s
  %0 = linalg.reduce {arith.addf} ins(%p : !s) outs(%start : !mean) dimensions = [0]
  return %0 : !mean
}

// CHECK-LABEL: @returned
// CHECK-NOT: scf.for
func.func @returned(%q: !x, %k: !x, %start: !mean) -> (!mean, !s) {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %p = attn.softmax %dots {attn.scores} : !s
  %0 = linalg.reduce {arith.addf} ins(%p : !s) outs(%start : !mean) dimensions = [0]
  return %0, %p : !mean, !s
}
