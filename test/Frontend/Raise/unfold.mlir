// Ops on scores get back the dimensions that an exporter folded together.
// RUN: attn-opt %s --attn-raise | FileCheck %s

!folded = tensor<6x4x4xf32>
!heads = tensor<2x3x4x4xf32>

// CHECK-LABEL: @cut_after(
// CHECK-DAG: %[[Q:.*]] = tensor.expand_shape %arg0
// CHECK-DAG: %[[K:.*]] = tensor.expand_shape %arg1
// CHECK: %[[DOTS:.*]] = attn.matmul %[[Q]], %[[K]] transpose_rhs
// CHECK-NEXT: %[[SCORES:.*]] = attn.scale %[[DOTS]]
// CHECK-NEXT: return %[[SCORES]]
func.func @cut_after(%q: !folded, %k: !folded) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!folded, !folded) -> !folded
  %scores = attn.scale %dots by 0.5 : !folded
  %0 = tensor.expand_shape %scores [[0, 1], [2], [3]] output_shape [2, 3, 4, 4] : !folded into !heads
  return %0 : !heads
}

// CHECK-LABEL: @also_read_folded(
// CHECK-NEXT: %[[DOTS:.*]] = attn.matmul %arg0, %arg1
// CHECK-NEXT: tensor.expand_shape %[[DOTS]]
func.func @also_read_folded(%q: !folded, %k: !folded) -> (!heads, !folded) {
  %dots = attn.matmul %q, %k transpose_rhs : (!folded, !folded) -> !folded
  %0 = tensor.expand_shape %dots [[0, 1], [2], [3]] output_shape [2, 3, 4, 4] : !folded into !heads
  return %0, %dots : !heads, !folded
}

// CHECK-LABEL: @keys_cut_after(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: tensor.expand_shape %[[WEIGHTS]]
func.func @keys_cut_after(%scores: !folded) -> tensor<6x4x2x2xf32> {
  %weights = attn.softmax %scores : !folded
  %0 = tensor.expand_shape %weights [[0], [1], [2, 3]] output_shape [6, 4, 2, 2]
      : !folded into tensor<6x4x2x2xf32>
  return %0 : tensor<6x4x2x2xf32>
}

// CHECK-LABEL: @joined_before(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: %[[V:.*]] = tensor.expand_shape %arg1
// CHECK-NEXT: %[[OUT:.*]] = attn.matmul %[[WEIGHTS]], %[[V]]
// CHECK-NEXT: tensor.collapse_shape %[[OUT]]
func.func @joined_before(%scores: !heads, %v: !folded) -> !folded {
  %weights = attn.softmax %scores : !heads
  %joined = tensor.collapse_shape %weights [[0, 1], [2], [3]] : !heads into !folded
  %0 = attn.matmul %joined, %v : (!folded, !folded) -> !folded
  return %0 : !folded
}

// A folded position is put together from its parts.

// CHECK-LABEL: @position(
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<2x3x4x4xf32>)
// CHECK-DAG: %[[BATCH:.*]] = linalg.index 0
// CHECK-DAG: %[[FIRST:.*]] = arith.muli %[[BATCH]], %c3
// CHECK-DAG: %[[HEAD:.*]] = linalg.index 1
// CHECK: arith.addi %[[FIRST]], %[[HEAD]]
func.func @position(%scores: !heads, %init: !folded) -> !folded {
  %weights = attn.softmax %scores : !heads
  %joined = tensor.collapse_shape %weights [[0, 1], [2], [3]] : !heads into !folded
  %0 = linalg.map ins(%joined : !folded) outs(%init : !folded) (%w: f32, %unused: f32) {
    %head = linalg.index 0 : index
    %whole = arith.index_cast %head : index to i32
    %real = arith.sitofp %whole : i32 to f32
    %product = arith.mulf %w, %real : f32
    linalg.yield %product : f32
  }
  return %0 : !folded
}

// CHECK-LABEL: @not_scores(
// CHECK-NEXT: %[[JOINED:.*]] = tensor.collapse_shape %arg0
// CHECK-NEXT: attn.matmul %[[JOINED]], %arg1
func.func @not_scores(%x: !heads, %v: !folded) -> !folded {
  %joined = tensor.collapse_shape %x [[0, 1], [2], [3]] : !heads into !folded
  %0 = attn.matmul %joined, %v : (!folded, !folded) -> !folded
  return %0 : !folded
}
