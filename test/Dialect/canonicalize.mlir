// RUN: attn-opt %s --canonicalize | FileCheck %s

!s = tensor<4x4xf32>

// CHECK-LABEL: @no_effect
// CHECK-NEXT: return %arg0
func.func @no_effect(%s: !s) -> !s {
  %one = arith.constant 1.0 : f32
  %all = arith.constant dense<true> : tensor<4xi1>
  %zero = arith.constant dense<0.0> : !s
  %0 = attn.scale %s by %one : !s
  %1 = attn.mask %0 where %all : !s, tensor<4xi1>
  %2 = attn.mask %1 add %zero : !s, !s
  return %2 : !s
}

// CHECK-LABEL: @repeated_causal
// CHECK-NEXT: %0 = attn.mask %arg0 causal top_left
// CHECK-NEXT: return %0
func.func @repeated_causal(%s: !s) -> !s {
  %c0 = arith.constant 0 : index
  %0 = attn.mask %s causal offset %c0 : !s
  %1 = attn.mask %0 causal top_left : !s
  return %1 : !s
}

// CHECK-LABEL: @repeated_bias_adds_twice
// CHECK-COUNT-2: attn.mask
func.func @repeated_bias_adds_twice(%s: !s, %bias: !s) -> !s {
  %0 = attn.mask %s add %bias : !s, !s
  %1 = attn.mask %0 add %bias : !s, !s
  return %1 : !s
}

// CHECK-LABEL: @transpose
// CHECK-NEXT: attn.matmul %arg0, %arg1 transpose_rhs
func.func @transpose(%q: !s, %k: !s) -> !s {
  %empty = tensor.empty() : !s
  %kt = linalg.transpose ins(%k : !s) outs(%empty : !s) permutation = [1, 0]
  %0 = attn.matmul %q, %kt : (!s, !s) -> !s
  return %0 : !s
}

// CHECK-LABEL: @idle_regions
// CHECK: attn.attention {{.*}} captures(%arg2 : i1) outs({{.*}}) mask {
// CHECK-NEXT: ^bb0(%{{.*}}: index, %{{.*}}: index, %[[ON:.*]]: i1):
// CHECK-NEXT: attn.yield %[[ON]]
func.func @idle_regions(%x: !s, %unused: f32, %on: i1) -> !s {
  %0 = attn.attention ins(%x, %x, %x : !s, !s, !s)
      captures(%unused, %on : f32, i1) outs(%x : !s) score {
  ^bb0(%s: f32, %i: index, %j: index, %a: f32, %b: i1):
    attn.yield %s : f32
  } mask {
  ^bb0(%i: index, %j: index, %a: f32, %b: i1):
    attn.yield %b : i1
  } -> !s
  return %0 : !s
}

// CHECK-LABEL: @idle_weight_and_epilogue
// CHECK-NEXT: attn.attention ins({{[^)]*}}) outs({{[^)]*}}) -> tensor
func.func @idle_weight_and_epilogue(%x: !s, %unused: f32) -> !s {
  %0 = attn.attention ins(%x, %x, %x : !s, !s, !s) captures(%unused : f32)
      epilogue_captures(%unused : f32) outs(%x : !s) weight {
  ^bb0(%w: f32, %i: index, %j: index, %a: f32):
    attn.yield %w : f32
  } epilogue {
  ^bb0(%y: f32, %i: index, %c: index, %a: f32):
    attn.yield %y : f32
  } -> !s
  return %0 : !s
}

// CHECK-LABEL: @statistic_alone
// CHECK-NEXT: attn.attention {{.*}} reduction max {unnormalized} score {
// CHECK-NEXT: ^bb0(%[[PRODUCT:.*]]: f32,
// CHECK-NEXT: %[[ZERO:.*]] = arith.constant 0.0
// CHECK-NEXT: attn.yield %[[ZERO]], %[[PRODUCT]]
func.func @statistic_alone(%x: !s, %rows: tensor<4xf32>) -> tensor<4xf32> {
  %0:2 = attn.attention ins(%x, %x, %x : !s, !s, !s) outs(%x, %rows : !s, tensor<4xf32>)
      reduction max {unnormalized} -> !s, tensor<4xf32>
  return %0#1 : tensor<4xf32>
}
