// RUN: attn-opt %s --attn-lower-graph | FileCheck %s --implicit-check-not="= attn."

!s = tensor<5x5xf32>

// In a module of our own, the pass also takes upstream's ops.
module attributes {attn.standalone} {

// CHECK-LABEL: @accumulates_in_f32
// CHECK: linalg.fill {{.*}} -> tensor<2x4xf32>
// CHECK: "reduction"
// CHECK: arith.addf {{.*}} : f32
// CHECK: arith.truncf {{.*}} : f32 to f16
func.func @accumulates_in_f32(%a: tensor<2x3xf16>, %b: tensor<3x4xf16>) -> tensor<2x4xf16> {
  %0 = attn.matmul %a, %b : (tensor<2x3xf16>, tensor<3x4xf16>) -> tensor<2x4xf16>
  return %0 : tensor<2x4xf16>
}

// Each op of the chain overwrites the one score matrix, which is the result.
// RUN: attn-compile %s --entry=in_place --emit=tiled -o - | FileCheck %s --check-prefix=BUFFERS
// BUFFERS-NOT: {{linalg.copy|memref.alloc.*5x5}}
// BUFFERS: math.exp
// BUFFERS-NOT: {{linalg.copy|memref.alloc.*5x5}}
func.func @in_place(%q: tensor<5x8xf32>) -> !s {
  %dots = attn.matmul %q, %q transpose_rhs : (tensor<5x8xf32>, tensor<5x8xf32>) -> !s
  %scaled = attn.scale %dots by 0.5 : !s
  %capped = math.tanh %scaled : !s
  %masked = attn.mask %capped causal top_left : !s
  %weights = attn.softmax %masked : !s
  return %weights : !s
}

// CHECK-LABEL: @total_functions
// CHECK: %[[SAFE:.*]] = arith.select %{{.*}}, %c1{{.*}}, %arg2
// CHECK: %[[ROW:.*]] = arith.divsi %arg1, %[[SAFE]]
// CHECK: %[[BELOW:.*]] = arith.minsi %[[ROW]], %c6
// CHECK: %[[INSIDE:.*]] = arith.maxsi %[[BELOW]], %c0
// CHECK: tensor.extract %arg0[%[[INSIDE]]]
func.func @total_functions(%table: tensor<7xf32>, %i: index, %n: index) -> f32 {
  %row = arith.divsi %i, %n : index
  %0 = tensor.extract %table[%row] : tensor<7xf32>
  return %0 : f32
}

}
