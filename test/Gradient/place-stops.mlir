// RUN: attn-opt %s --attn-place-stops --canonicalize | FileCheck %s
// RUN: attn-opt %s --attn-place-stops=erase | FileCheck %s --check-prefix=ERASED

// CHECK-LABEL: func @weights
// CHECK-DAG: %[[Q:.*]] = attn.stop_gradient %arg0
// CHECK-DAG: %[[K:.*]] = attn.stop_gradient %arg1
// CHECK: attn.matmul %[[Q]], %[[K]]
// CHECK: %[[WEIGHTS:.*]] = attn.softmax
// CHECK: %[[OUT:.*]] = attn.matmul %[[WEIGHTS]], %arg2
// CHECK: attn.stop_gradient %[[OUT]]

// ERASED: func @weights
// ERASED-NOT: attn.stop_gradient
!x = tensor<4x4xf32>
func.func @weights(%q: !x, %k: !x, %v: !x) -> (!x, !x) {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !x
  %weights = attn.softmax %dots : !x
  %fixed = attn.stop_gradient %weights : !x
  %out = attn.matmul %fixed, %v : (!x, !x) -> !x
  %target = attn.stop_gradient %out : !x
  return %out, %target : !x, !x
}
