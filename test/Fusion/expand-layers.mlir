// RUN: attn-opt %s --attn-expand-layers | FileCheck %s

!x = tensor<2x?x32xf32>
!heads = tensor<2x4x?x8xf32>

// CHECK-LABEL: @projection
// CHECK: attn.matmul %arg0, %arg1
// CHECK: arith.addf
// CHECK: tensor.expand_shape
// CHECK: linalg.transpose {{.*}} permutation = [0, 2, 1, 3]
// CHECK-NEXT: return
func.func @projection(%x: !x, %w: tensor<32x32xf32>, %bias: tensor<32xf32>) -> !heads {
  %y = attn.linear %x, %w, %bias : (!x, tensor<32x32xf32>, tensor<32xf32>) -> !x
  %heads = attn.split_heads %y into 4 : !x -> !heads
  return %heads : !heads
}

// What fusion matches stays.
// CHECK-LABEL: @no_shorthand
// CHECK-NEXT: attn.softmax
func.func @no_shorthand(%x: !x) -> !x {
  %0 = attn.softmax %x : !x
  return %0 : !x
}
