// RUN: attn-opt %s --attn-raise --split-input-file | FileCheck %s

// A sum of products is an attn.matmul.

#ik = affine_map<(i, j, k) -> (i, k)>
#jk = affine_map<(i, j, k) -> (j, k)>
#ij = affine_map<(i, j, k) -> (i, j)>
#dots = {indexing_maps = [#ik, #jk, #ij], iterator_types = ["parallel", "parallel", "reduction"]}
!x = tensor<4x4xf32>
!half = tensor<4x4xf16>

// CHECK-LABEL: @named(
// CHECK-NEXT: %[[PRODUCT:.*]] = attn.matmul %arg0, %arg1 :
// CHECK-NEXT: return %[[PRODUCT]]
func.func @named(%a: !x, %b: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !x
  %0 = linalg.matmul ins(%a, %b : !x, !x) outs(%zeros : !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @widened_and_added(
// CHECK-NEXT: %[[PRODUCT:.*]] = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<4x4xf16>, tensor<4x4xf16>) -> tensor<4x4xf32>
// CHECK-NEXT: arith.addf %[[PRODUCT]], %arg2
func.func @widened_and_added(%a: !half, %b: !half, %start: !x) -> !x {
  %0 = linalg.generic #dots ins(%a, %b : !half, !half) outs(%start : !x) {
  ^bb0(%x: f16, %y: f16, %sum: f32):
    %wide_x = arith.extf %x : f16 to f32
    %wide_y = arith.extf %y : f16 to f32
    %product = arith.mulf %wide_x, %wide_y : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @greatest_product(
// CHECK-NOT: attn.matmul
// CHECK: arith.maximumf
func.func @greatest_product(%a: !x, %b: !x, %start: !x) -> !x {
  %0 = linalg.generic #dots ins(%a, %b : !x, !x) outs(%start : !x) {
  ^bb0(%x: f32, %y: f32, %most: f32):
    %product = arith.mulf %x, %y : f32
    %next = arith.maximumf %most, %product : f32
    linalg.yield %next : f32
  } -> !x
  return %0 : !x
}

// A product transposes its right operand itself, but not its left one.

// CHECK-LABEL: @right_transposed(
// CHECK-NEXT: attn.matmul %arg0, %arg1 transpose_rhs
func.func @right_transposed(%a: !x, %b: !x, %init: !x) -> !x {
  %turned = linalg.transpose ins(%b : !x) outs(%init : !x) permutation = [1, 0]
  %0 = attn.matmul %a, %turned : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @left_transposed(
// CHECK-NEXT: %[[TURNED:.*]] = linalg.transpose ins(%arg0
// CHECK-NEXT: attn.matmul %[[TURNED]], %arg1 :
func.func @left_transposed(%a: !x, %b: !x, %init: !x) -> !x {
  %turned = linalg.transpose ins(%a : !x) outs(%init : !x) permutation = [1, 0]
  %0 = attn.matmul %turned, %b : (!x, !x) -> !x
  return %0 : !x
}

// Vᵀ Pᵀ is (P V)ᵀ, where the sum runs along the softmax's rows.

// CHECK-LABEL: @weights_on_the_right(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax
// CHECK-NEXT: %[[OUT:.*]] = attn.matmul %[[WEIGHTS]], %arg1 transpose_rhs
// CHECK: linalg.transpose ins(%[[OUT]]
func.func @weights_on_the_right(%scores: !x, %v: !x) -> !x {
  %weights = attn.softmax %scores : !x
  %0 = attn.matmul %v, %weights transpose_rhs : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @sum_over_queries(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax
// CHECK-NEXT: attn.matmul %arg1, %[[WEIGHTS]] :
func.func @sum_over_queries(%scores: !x, %v: !x) -> !x {
  %weights = attn.softmax %scores : !x
  %0 = attn.matmul %v, %weights : (!x, !x) -> !x
  return %0 : !x
}

// The first product is turned so that its columns are the softmax's.

// CHECK-LABEL: @keys_as_rows(
// CHECK-NEXT: %[[DOTS:.*]] = attn.matmul %arg0, %arg1 transpose_rhs
// CHECK-NEXT: attn.softmax %[[DOTS]]
func.func @keys_as_rows(%q: !x, %k: !x, %v: !x, %init: !x) -> !x {
  %dots = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !x
  %turned = linalg.transpose ins(%dots : !x) outs(%init : !x) permutation = [1, 0]
  %weights = attn.softmax %turned : !x
  %0 = attn.matmul %weights, %v : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @keys_as_rows_without_values(
// CHECK-NEXT: %[[DOTS:.*]] = attn.matmul %arg1, %arg0 transpose_rhs
// CHECK-NEXT: linalg.transpose ins(%[[DOTS]]
func.func @keys_as_rows_without_values(%q: !x, %k: !x, %init: !x) -> !x {
  %dots = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !x
  %turned = linalg.transpose ins(%dots : !x) outs(%init : !x) permutation = [1, 0]
  %weights = attn.softmax %turned : !x
  return %weights : !x
}

// -----

!x = tensor<4x4x4xf32>
!half = tensor<4x4x4xf16>

// A product broadcasts its operands itself, as long as one of them has the size.

// CHECK-LABEL: @right_broadcast(
// CHECK-NEXT: attn.matmul %arg0, %arg1 : (tensor<4x4x4xf32>, tensor<4x4xf32>)
func.func @right_broadcast(%a: !x, %b: tensor<4x4xf32>, %init: !x) -> !x {
  %wide = linalg.broadcast ins(%b : tensor<4x4xf32>) outs(%init : !x) dimensions = [0]
  %0 = attn.matmul %a, %wide : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @both_broadcast(
// CHECK-NEXT: %[[WIDE:.*]] = linalg.generic
// CHECK: attn.matmul %[[WIDE]], %[[WIDE]]
func.func @both_broadcast(%b: tensor<4x4xf32>, %init: !x) -> !x {
  %wide = linalg.broadcast ins(%b : tensor<4x4xf32>) outs(%init : !x) dimensions = [0]
  %0 = attn.matmul %wide, %wide : (!x, !x) -> !x
  return %0 : !x
}

// A positive factor of Q or K moves behind the product, which must not overflow for it.

// CHECK-LABEL: @factor(
// CHECK-NEXT: %[[DOTS:.*]] = attn.matmul %arg0, %arg1 transpose_rhs {{.*}} -> tensor<4x4x4xf32>
// CHECK-NEXT: %[[SCALED:.*]] = attn.scale %[[DOTS]] by 1.25{{0*}}e-01
// CHECK-NEXT: arith.truncf %[[SCALED]]
func.func @factor(%q: !half, %k: !half) -> !half {
  %eights = arith.constant dense<8.0> : !half
  %small = arith.divf %q, %eights : !half
  %0 = attn.matmul %small, %k transpose_rhs : (!half, !half) -> !half
  return %0 : !half
}

// CHECK-LABEL: @factor_of_zero(
// CHECK-NEXT: %[[SCALED:.*]] = attn.scale %arg0
// CHECK-NEXT: attn.matmul %[[SCALED]]
func.func @factor_of_zero(%q: !x, %k: !x) -> !x {
  %small = attn.scale %q by 0.0 : !x
  %0 = attn.matmul %small, %k transpose_rhs : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @factor_of_a_projection(
// CHECK-NEXT: %[[SCALED:.*]] = attn.scale %arg0
// CHECK-NEXT: attn.matmul %[[SCALED]]
func.func @factor_of_a_projection(%x: !x, %w: tensor<4x4xf32>) -> !x {
  %small = attn.scale %x by 0.5 : !x
  %0 = attn.matmul %small, %w : (!x, tensor<4x4xf32>) -> !x
  return %0 : !x
}

// A view of the weights that keeps their rows is a view of the scores.

// CHECK-LABEL: @heads_and_queries_swapped(
// CHECK: %[[TURNED:.*]] = linalg.transpose ins(%arg0
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %[[TURNED]]
// CHECK-NEXT: attn.matmul %[[WEIGHTS]]
func.func @heads_and_queries_swapped(%scores: !x, %v: !x, %init: !x) -> !x {
  %weights = attn.softmax %scores : !x
  %turned = linalg.transpose ins(%weights : !x) outs(%init : !x) permutation = [1, 0, 2]
  %0 = attn.matmul %turned, %v : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @queries_and_keys_swapped(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: linalg.transpose ins(%[[WEIGHTS]]
func.func @queries_and_keys_swapped(%scores: !x, %v: !x, %init: !x) -> !x {
  %weights = attn.softmax %scores : !x
  %turned = linalg.transpose ins(%weights : !x) outs(%init : !x) permutation = [0, 2, 1]
  %0 = attn.matmul %turned, %v : (!x, !x) -> !x
  return %0 : !x
}

// Heads that are each repeated in a row are grouped heads.

!two = tensor<2x4x4xf32>
!repeated = tensor<2x2x4x4xf32>

// CHECK-LABEL: @each_head_twice(
// CHECK-NEXT: attn.matmul %arg0, %arg1 transpose_rhs grouped
func.func @each_head_twice(%q: !x, %k: !two, %init: !repeated) -> !x {
  %wide = linalg.broadcast ins(%k : !two) outs(%init : !repeated) dimensions = [1]
  %heads = tensor.collapse_shape %wide [[0, 1], [2], [3]] : !repeated into !x
  %0 = attn.matmul %q, %heads transpose_rhs : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @all_heads_twice(
// CHECK: %[[HEADS:.*]] = tensor.collapse_shape
// CHECK-NEXT: attn.matmul %arg0, %[[HEADS]] transpose_rhs :
func.func @all_heads_twice(%q: !x, %k: !two, %init: !repeated) -> !x {
  %wide = linalg.broadcast ins(%k : !two) outs(%init : !repeated) dimensions = [0]
  %heads = tensor.collapse_shape %wide [[0, 1], [2], [3]] : !repeated into !x
  %0 = attn.matmul %q, %heads transpose_rhs : (!x, !x) -> !x
  return %0 : !x
}
