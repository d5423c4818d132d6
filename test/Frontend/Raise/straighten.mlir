// No view is left between the ops on the scores of an attention.
// RUN: attn-opt %s --attn-raise | FileCheck %s

!x = tensor<2x6x4xf32>
!scores = tensor<2x6x6xf32>
!last = tensor<6x6x2xf32>
!grid = tensor<2x2x3x2x3xf32>

// CHECK-LABEL: @heads_last(
// CHECK: %[[DOTS:.*]] = attn.matmul %arg0, %arg1 transpose_rhs
// CHECK-NEXT: %[[WEIGHTS:.*]] = math.tanh %[[DOTS]] : tensor<2x6x6xf32>
// CHECK-NEXT: attn.matmul %[[WEIGHTS]], %arg2
// CHECK: linalg.generic {{.*}} ins(%[[WEIGHTS]] : tensor<2x6x6xf32>) outs(%{{.*}} : tensor<2x6xf32>)
func.func @heads_last(%q: !x, %k: !x, %v: !x, %a: !last, %b: !scores) -> (!x, tensor<6x2xf32>) {
  %dots = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !scores
  %last = linalg.transpose ins(%dots : !scores) outs(%a : !last) permutation = [2, 1, 0]
  %weights = math.tanh %last : !last
  %back = linalg.transpose ins(%weights : !last) outs(%b : !scores) permutation = [2, 0, 1]
  %out = attn.matmul %back, %v : (!scores, !x) -> !x
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<6x2xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<6x2xf32>) -> tensor<6x2xf32>
  %sums = linalg.reduce { arith.addf } ins(%weights : !last) outs(%zeros : tensor<6x2xf32>) dimensions = [1]
  return %out, %sums : !x, tensor<6x2xf32>
}

// CHECK-LABEL: @grid(
// CHECK-DAG: %[[DOTS:.*]] = attn.matmul %arg0, %arg1 transpose_rhs {{.*}} -> tensor<2x6x6xf32>
// CHECK-DAG: %[[BIAS:.*]] = tensor.collapse_shape %arg3
// CHECK: %[[SCORES:.*]] = arith.addf %[[DOTS]], %[[BIAS]]
// CHECK-NEXT: attn.softmax %[[SCORES]]
func.func @grid(%q: !x, %k: !x, %v: !x, %bias: !grid) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %grid = tensor.expand_shape %dots [[0], [1, 2], [3, 4]] output_shape [2, 2, 3, 2, 3] : !scores into !grid
  %biased = arith.addf %grid, %bias : !grid
  %scores = tensor.collapse_shape %biased [[0], [1, 2], [3, 4]] : !grid into !scores
  %weights = attn.softmax %scores : !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}

// A causal mask knows its queries from its keys.

// CHECK-LABEL: @mask_then_transposed(
// CHECK: %[[MASKED:.*]] = attn.mask
// CHECK-NEXT: linalg.transpose ins(%[[MASKED]]
func.func @mask_then_transposed(%q: !x, %k: !x, %v: !x, %init: !scores) -> !x {
  %dots = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !scores
  %masked = attn.mask %dots causal top_left : !scores
  %turned = linalg.transpose ins(%masked : !scores) outs(%init : !scores) permutation = [0, 2, 1]
  %weights = attn.softmax %turned : !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}

// Rows of the weights are rows of Q, but a softmax needs all its keys.

// CHECK-LABEL: @slice(
// CHECK-NEXT: %[[Q:.*]] = tensor.extract_slice %arg0[0, 4, 0] [2, 2, 4]
// CHECK-NEXT: %[[DOTS:.*]] = attn.matmul %[[Q]], %arg1
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %[[DOTS]]
// CHECK-NEXT: tensor.extract_slice %[[WEIGHTS]][0, 0, 1] [2, 2, 5]
func.func @slice(%q: !x, %k: !x) -> tensor<2x2x5xf32> {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %weights = attn.softmax %dots : !scores
  %part = tensor.extract_slice %weights[0, 4, 1] [2, 2, 5] [1, 1, 1] : !scores to tensor<2x2x5xf32>
  return %part : tensor<2x2x5xf32>
}
