// RUN: attn-opt %s --attn-raise --split-input-file | FileCheck %s

!x = tensor<4x4xf32>
!row = tensor<4xf32>

// CHECK-LABEL: @named_along_columns(
// CHECK: %[[TURNED:.*]] = linalg.transpose ins(%arg0
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %[[TURNED]]
// CHECK: linalg.transpose ins(%[[WEIGHTS]]
func.func @named_along_columns(%x: !x) -> !x {
  %0 = linalg.softmax dimension(0) ins(%x : !x) outs(%x : !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @named_in_8_bits(
// CHECK-NEXT: linalg.softmax
!narrow = tensor<4x4xf8E5M2>
func.func @named_in_8_bits(%x: !narrow) -> !narrow {
  %0 = linalg.softmax dimension(1) ins(%x : !narrow) outs(%x : !narrow) -> !narrow
  return %0 : !narrow
}

// exp(x) / Σ exp(x)

// CHECK-LABEL: @quotient(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: return %[[WEIGHTS]]
func.func @quotient(%x: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !row
  %powers = math.exp %x : !x
  %sums = linalg.reduce { arith.addf } ins(%powers : !x) outs(%zeros : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : !row) outs(%x : !x) dimensions = [1]
  %0 = arith.divf %powers, %wide : !x
  return %0 : !x
}

// CHECK-LABEL: @reciprocal(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: return %[[WEIGHTS]]
func.func @reciprocal(%x: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !row
  %ones = arith.constant dense<1.0> : !row
  %powers = math.exp %x : !x
  %sums = linalg.reduce { arith.addf } ins(%powers : !x) outs(%zeros : !row) dimensions = [1]
  %inverse = arith.divf %ones, %sums : !row
  %wide = linalg.broadcast ins(%inverse : !row) outs(%x : !x) dimensions = [1]
  %0 = linalg.mul ins(%wide, %powers : !x, !x) outs(%x : !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @sum_of_something_else(
// CHECK-NOT: attn.softmax
func.func @sum_of_something_else(%x: !x, %y: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !row
  %powers = math.exp %x : !x
  %others = math.exp %y : !x
  %sums = linalg.reduce { arith.addf } ins(%others : !x) outs(%zeros : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : !row) outs(%x : !x) dimensions = [1]
  %0 = arith.divf %powers, %wide : !x
  return %0 : !x
}

// CHECK-LABEL: @sum_of_another_row(
// CHECK-NOT: attn.softmax
func.func @sum_of_another_row(%x: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !row
  %powers = math.exp %x : !x
  %sums = linalg.reduce { arith.addf } ins(%powers : !x) outs(%zeros : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : !row) outs(%x : !x) dimensions = [0]
  %0 = arith.divf %powers, %wide : !x
  return %0 : !x
}

// CHECK-LABEL: @sum_that_starts_elsewhere(
// CHECK-NOT: attn.softmax
func.func @sum_that_starts_elsewhere(%x: !x, %start: !row) -> !x {
  %powers = math.exp %x : !x
  %sums = linalg.reduce { arith.addf } ins(%powers : !x) outs(%start : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : !row) outs(%x : !x) dimensions = [1]
  %0 = arith.divf %powers, %wide : !x
  return %0 : !x
}

// (exp(x) · V) / Σ exp(x)

// CHECK-LABEL: @late_quotient(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: %[[OUT:.*]] = attn.matmul %[[WEIGHTS]], %arg1
// CHECK-NEXT: return %[[OUT]]
func.func @late_quotient(%x: !x, %v: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !row
  %powers = math.exp %x : !x
  %sums = linalg.reduce { arith.addf } ins(%powers : !x) outs(%zeros : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%sums : !row) outs(%x : !x) dimensions = [1]
  %out = attn.matmul %powers, %v : (!x, !x) -> !x
  %0 = arith.divf %out, %wide : !x
  return %0 : !x
}

// CHECK-LABEL: @late_quotient_by_columns(
// CHECK-NOT: attn.softmax
func.func @late_quotient_by_columns(%x: !x, %v: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !row
  %powers = math.exp %x : !x
  %sums = linalg.reduce { arith.addf } ins(%powers : !x) outs(%zeros : !row) dimensions = [0]
  %wide = linalg.broadcast ins(%sums : !row) outs(%x : !x) dimensions = [1]
  %out = attn.matmul %powers, %v : (!x, !x) -> !x
  %0 = arith.divf %out, %wide : !x
  return %0 : !x
}

// softmax(x − max x)

// CHECK-LABEL: @shift(
// CHECK-NEXT: attn.softmax %arg0
func.func @shift(%x: !x) -> !x {
  %lowest = arith.constant dense<0xFF800000> : !row
  %peaks = linalg.reduce { arith.maximumf } ins(%x : !x) outs(%lowest : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%peaks : !row) outs(%x : !x) dimensions = [1]
  %shifted = arith.subf %x, %wide : !x
  %0 = attn.softmax %shifted : !x
  return %0 : !x
}

// CHECK-LABEL: @shift_by_columns(
// CHECK: %[[SHIFTED:.*]] = arith.subf
// CHECK-NEXT: attn.softmax %[[SHIFTED]]
func.func @shift_by_columns(%x: !x) -> !x {
  %lowest = arith.constant dense<0xFF800000> : !row
  %peaks = linalg.reduce { arith.maximumf } ins(%x : !x) outs(%lowest : !row) dimensions = [0]
  %wide = linalg.broadcast ins(%peaks : !row) outs(%x : !x) dimensions = [0]
  %shifted = arith.subf %x, %wide : !x
  %0 = attn.softmax %shifted : !x
  return %0 : !x
}

// CHECK-LABEL: @shift_beside_a_sink(
// CHECK: %[[SHIFTED:.*]] = arith.subf
// CHECK-NEXT: attn.softmax %[[SHIFTED]] sink
func.func @shift_beside_a_sink(%x: !x, %sink: tensor<f32>) -> !x {
  %lowest = arith.constant dense<0xFF800000> : !row
  %peaks = linalg.reduce { arith.maximumf } ins(%x : !x) outs(%lowest : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%peaks : !row) outs(%x : !x) dimensions = [1]
  %shifted = arith.subf %x, %wide : !x
  %0 = attn.softmax %shifted sink %sink : !x, tensor<f32>
  return %0 : !x
}

// A change of the weights' type becomes an op on the tensor.

!half = tensor<4x4xf16>

// CHECK-LABEL: @narrowed_weights(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax
// CHECK-NEXT: arith.truncf %[[WEIGHTS]] : tensor<4x4xf32> to tensor<4x4xf16>
func.func @narrowed_weights(%x: !x, %init: !half) -> !half {
  %weights = attn.softmax %x : !x
  %0 = linalg.map ins(%weights : !x) outs(%init : !half) (%weight: f32, %unused: f16) {
    %narrow = arith.truncf %weight : f32 to f16
    linalg.yield %narrow : f16
  }
  return %0 : !half
}

// CHECK-LABEL: @narrowed_squares(
// CHECK: arith.mulf
// CHECK-NEXT: arith.truncf {{.*}} : f32 to f16
func.func @narrowed_squares(%x: !x, %init: !half) -> !half {
  %weights = attn.softmax %x : !x
  %0 = linalg.map ins(%weights : !x) outs(%init : !half) (%weight: f32, %unused: f16) {
    %square = arith.mulf %weight, %weight : f32
    %narrow = arith.truncf %square : f32 to f16
    linalg.yield %narrow : f16
  }
  return %0 : !half
}

// -----

// A column that is appended before a softmax and cut off after it is a sink.

!x = tensor<2x4x4xf32>
!column = tensor<2x4x1xf32>
!wider = tensor<2x4x5xf32>

// CHECK-LABEL: @sink(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0 sink %arg1
// CHECK-NEXT: return %[[WEIGHTS]]
func.func @sink(%x: !x, %logits: tensor<2xf32>, %init: !column) -> !x {
  %column = linalg.broadcast ins(%logits : tensor<2xf32>) outs(%init : !column) dimensions = [1, 2]
  %all = tensor.concat dim(2) %x, %column : (!x, !column) -> !wider
  %weights = attn.softmax %all : !wider
  %0 = tensor.extract_slice %weights[0, 0, 0] [2, 4, 4] [1, 1, 1] : !wider to !x
  return %0 : !x
}

// CHECK-LABEL: @sink_for_each_query(
// CHECK: %[[ALL:.*]] = tensor.concat
// CHECK-NEXT: attn.softmax %[[ALL]] :
func.func @sink_for_each_query(%x: !x, %column: !column) -> !x {
  %all = tensor.concat dim(2) %x, %column : (!x, !column) -> !wider
  %weights = attn.softmax %all : !wider
  %0 = tensor.extract_slice %weights[0, 0, 0] [2, 4, 4] [1, 1, 1] : !wider to !x
  return %0 : !x
}

// CHECK-LABEL: @first_column_cut_off(
// CHECK: %[[ALL:.*]] = tensor.concat
// CHECK-NEXT: attn.softmax %[[ALL]] :
func.func @first_column_cut_off(%x: !x, %logits: tensor<2xf32>, %init: !column) -> !x {
  %column = linalg.broadcast ins(%logits : tensor<2xf32>) outs(%init : !column) dimensions = [1, 2]
  %all = tensor.concat dim(2) %x, %column : (!x, !column) -> !wider
  %weights = attn.softmax %all : !wider
  %0 = tensor.extract_slice %weights[0, 0, 1] [2, 4, 4] [1, 1, 1] : !wider to !x
  return %0 : !x
}
