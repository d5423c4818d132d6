// RUN: attn-opt %s --attn-lower-reference | FileCheck %s

!x = tensor<4x4xbf16>

// Nothing is rounded between the arguments and the result.
// CHECK-LABEL: @graph
// CHECK-COUNT-2: arith.extf %arg0 : tensor<4x4xbf16> to tensor<4x4xf64>
// CHECK: %[[DOTS:.*]] = attn.matmul {{.*}} -> tensor<4x4xf64>
// CHECK: %[[P:.*]] = attn.softmax %[[DOTS]] : tensor<4x4xf64>
// CHECK: arith.truncf %[[P]] : tensor<4x4xf64> to tensor<4x4xbf16>
func.func @graph(%x: !x) -> !x {
  %dots = attn.matmul %x, %x : (!x, !x) -> tensor<4x4xf32>
  %narrow = arith.truncf %dots : tensor<4x4xf32> to !x
  %p = attn.softmax %narrow : !x
  return %p : !x
}

// A bucket number must not change with the precision.
// CHECK-LABEL: @bucket
// CHECK: math.log %arg0 : f32
func.func @bucket(%distance: f32) -> i32 {
  %log = math.log %distance : f32
  %bucket = arith.fptosi %log : f32 to i32
  return %bucket : i32
}

// CHECK-LABEL: @fused
// CHECK: attn.matmul {{.*}} transpose_rhs {{.*}} -> tensor<?x?xf64>
// CHECK: math.tanh %{{.*}} : f64
// CHECK: attn.softmax
// CHECK: attn.matmul
func.func @fused(%x: !x) -> !x {
  %0 = attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) score {
  ^bb0(%s: f32, %i: index, %j: index):
    %capped = math.tanh %s : f32
    attn.yield %capped : f32
  } -> !x
  return %0 : !x
}
