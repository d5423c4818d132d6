// RUN: attn-opt %s --attn-raise --split-input-file | FileCheck %s

// A linalg.generic that only moves elements is a transposition.

#ij = affine_map<(i, j) -> (i, j)>
#ji = affine_map<(i, j) -> (j, i)>
!x = tensor<4x4xf32>

// CHECK-LABEL: @copy(
// CHECK: %[[T:.*]] = linalg.transpose ins(%arg0 {{.*}} permutation = [1, 0]
// CHECK-NEXT: return %[[T]]
func.func @copy(%x: !x, %init: !x) -> !x {
  %0 = linalg.generic {indexing_maps = [#ji, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%x : !x) outs(%init : !x) {
  ^bb0(%a: f32, %unused: f32):
    linalg.yield %a : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @copy_that_repeats(
// CHECK-NEXT: %[[WIDE:.*]] = linalg.generic {{.*}} ins(%arg0 : tensor<4xf32>)
// CHECK: return %[[WIDE]]
func.func @copy_that_repeats(%x: tensor<4xf32>, %init: !x) -> !x {
  %0 = linalg.broadcast ins(%x : tensor<4xf32>) outs(%init : !x) dimensions = [0]
  return %0 : !x
}

// A gather at the op's own coordinates is an input.

// CHECK-LABEL: @gather(
// CHECK: linalg.generic {{.*}} ins(%arg0 : tensor<4xf32>)
// CHECK-NOT: tensor.extract
func.func @gather(%table: tensor<4xf32>, %x: !x) -> !x {
  %0 = linalg.generic {indexing_maps = [#ij], iterator_types = ["parallel", "parallel"]}
      outs(%x : !x) {
  ^bb0(%own: f32):
    %j = linalg.index 1 : index
    %term = tensor.extract %table[%j] : tensor<4xf32>
    %sum = arith.addf %own, %term : f32
    linalg.yield %sum : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @gather_from_a_longer_table(
// CHECK: tensor.extract %arg0
func.func @gather_from_a_longer_table(%table: tensor<9xf32>, %x: !x) -> !x {
  %0 = linalg.generic {indexing_maps = [#ij], iterator_types = ["parallel", "parallel"]}
      outs(%x : !x) {
  ^bb0(%own: f32):
    %j = linalg.index 1 : index
    %term = tensor.extract %table[%j] : tensor<9xf32>
    %sum = arith.addf %own, %term : f32
    linalg.yield %sum : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @gather_that_may_broadcast(
// CHECK: attn.require {{.*}} "a dynamic size of {} does not broadcast to {}"
// CHECK: linalg.generic {{.*}} ins(%arg0 : tensor<?xf32>)
// CHECK-NOT: tensor.extract
func.func @gather_that_may_broadcast(%table: tensor<?xf32>, %x: !x) -> !x {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %size = tensor.dim %table, %c0 : tensor<?xf32>
  %0 = linalg.generic {indexing_maps = [#ij], iterator_types = ["parallel", "parallel"]}
      outs(%x : !x) {
  ^bb0(%own: f32):
    %j = linalg.index 1 : index
    %is_one = arith.cmpi eq, %size, %c1 : index
    %at = arith.select %is_one, %c0, %j : index
    %term = tensor.extract %table[%at] : tensor<?xf32>
    %sum = arith.addf %own, %term : f32
    linalg.yield %sum : f32
  } -> !x
  return %0 : !x
}

// Units that one reshape adds and another drops, with a transposition between.

// CHECK-LABEL: @units(
// CHECK-NEXT: return %arg0
func.func @units(%x: !x, %init: tensor<4x1x4xf32>) -> !x {
  %0 = tensor.expand_shape %x [[0, 1], [2]] output_shape [1, 4, 4] : !x into tensor<1x4x4xf32>
  %1 = linalg.transpose ins(%0 : tensor<1x4x4xf32>) outs(%init : tensor<4x1x4xf32>)
      permutation = [1, 0, 2]
  %2 = tensor.collapse_shape %1 [[0, 1], [2]] : tensor<4x1x4xf32> into !x
  return %2 : !x
}

// CHECK-LABEL: @units_around_a_real_transposition(
// CHECK: linalg.transpose
func.func @units_around_a_real_transposition(%x: !x, %init: tensor<4x1x4xf32>) -> !x {
  %0 = tensor.expand_shape %x [[0, 1], [2]] output_shape [1, 4, 4] : !x into tensor<1x4x4xf32>
  %1 = linalg.transpose ins(%0 : tensor<1x4x4xf32>) outs(%init : tensor<4x1x4xf32>)
      permutation = [2, 0, 1]
  %2 = tensor.collapse_shape %1 [[0, 1], [2]] : tensor<4x1x4xf32> into !x
  return %2 : !x
}

// -----

// One element of a shape that was put in a tensor.

// CHECK-LABEL: @one_size(
// CHECK-NEXT: tensor.splat %arg1
func.func @one_size(%m: i64, %n: i64) -> tensor<1xi64> {
  %shape = tensor.from_elements %m, %n, %m : tensor<3xi64>
  %0 = tensor.extract_slice %shape[1] [1] [1] : tensor<3xi64> to tensor<1xi64>
  return %0 : tensor<1xi64>
}

// CHECK-LABEL: @two_sizes(
// CHECK: tensor.extract_slice
func.func @two_sizes(%m: i64, %n: i64) -> tensor<2xi64> {
  %shape = tensor.from_elements %m, %n, %m : tensor<3xi64>
  %0 = tensor.extract_slice %shape[1] [2] [1] : tensor<3xi64> to tensor<2xi64>
  return %0 : tensor<2xi64>
}

// -----

// Joining and then cutting is cutting and then joining, if the sizes divide.

!x = tensor<?x12xf32>

// CHECK-LABEL: @finer(
// CHECK-NOT: tensor.collapse_shape
// CHECK: %[[CUT:.*]] = tensor.expand_shape %arg0 {{\[}}[0], [1, 2]]
// CHECK-NEXT: return %[[CUT]]
func.func @finer(%x: !x) -> tensor<?x3x4xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : !x
  %flat = tensor.collapse_shape %x [[0, 1]] : !x into tensor<?xf32>
  %0 = tensor.expand_shape %flat [[0, 1, 2]] output_shape [%rows, 3, 4]
      : tensor<?xf32> into tensor<?x3x4xf32>
  return %0 : tensor<?x3x4xf32>
}

// CHECK-LABEL: @sizes_that_do_not_divide(
// CHECK-NEXT: %[[FLAT:.*]] = tensor.collapse_shape %arg0
// CHECK-NEXT: tensor.expand_shape %[[FLAT]]
func.func @sizes_that_do_not_divide(%x: tensor<2x3xf32>) -> tensor<3x2xf32> {
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<2x3xf32> into tensor<6xf32>
  %0 = tensor.expand_shape %flat [[0, 1]] output_shape [3, 2] : tensor<6xf32> into tensor<3x2xf32>
  return %0 : tensor<3x2xf32>
}
