// RUN: attn-opt %s --attn-fuse-elementwise | FileCheck %s

#i = affine_map<(i) -> (i)>
#map = {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
!x = tensor<4xf32>
!square = tensor<4x4xf32>

// CHECK-LABEL: @chain(
// CHECK-NEXT: linalg.generic {{.*}} ins(%arg0
// CHECK: %[[POWER:.*]] = math.exp
// CHECK-NEXT: math.tanh %[[POWER]]
// CHECK-NOT: linalg.generic
func.func @chain(%x: !x, %init: !x) -> !x {
  %powers = linalg.generic #map ins(%x : !x) outs(%init : !x) {
  ^bb0(%a: f32, %unused: f32):
    %power = math.exp %a : f32
    linalg.yield %power : f32
  } -> !x
  %0 = linalg.generic #map ins(%powers : !x) outs(%init : !x) {
  ^bb0(%a: f32, %unused: f32):
    %capped = math.tanh %a : f32
    linalg.yield %capped : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @read_for_each_column(
// CHECK: math.exp
// CHECK: linalg.generic
// CHECK: arith.addf
func.func @read_for_each_column(%x: !x, %init: !x, %y: !square) -> !square {
  %powers = linalg.generic #map ins(%x : !x) outs(%init : !x) {
  ^bb0(%a: f32, %unused: f32):
    %power = math.exp %a : f32
    linalg.yield %power : f32
  } -> !x
  %0 = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]} ins(%powers : !x) outs(%y : !square) {
  ^bb0(%a: f32, %own: f32):
    %sum = arith.addf %a, %own : f32
    linalg.yield %sum : f32
  } -> !square
  return %0 : !square
}

// CHECK-LABEL: @fill(
// CHECK-NOT: linalg.fill
// CHECK: arith.addf %arg0,
func.func @fill(%number: f32, %x: !x) -> !x {
  %same = linalg.fill ins(%number : f32) outs(%x : !x) -> !x
  %0 = linalg.generic #map ins(%same : !x) outs(%x : !x) {
  ^bb0(%a: f32, %own: f32):
    %sum = arith.addf %a, %own : f32
    linalg.yield %sum : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @unit(
// CHECK-NEXT: tensor.extract_slice %arg0[0, 0] [1, 4] [1, 1]
func.func @unit(%x: tensor<1x4xf32>) -> !x {
  %0 = tensor.collapse_shape %x [[0, 1]] : tensor<1x4xf32> into !x
  return %0 : !x
}
