// Exporters guard a softmax against rows that have none. attn.softmax gives those rows zeros.
// RUN: attn-opt %s --attn-raise | FileCheck %s --implicit-check-not=attn.guard

!x = tensor<4x4xf32>
!row = tensor<4xf32>

// CHECK-LABEL: @zeros_for_empty_rows(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: return %[[WEIGHTS]]
func.func @zeros_for_empty_rows(%x: !x, %init: !x) -> !x {
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant 0xFF800000 : f32
  %start = arith.constant dense<0xFF800000> : !row
  %peaks = linalg.reduce { arith.maximumf } ins(%x : !x) outs(%start : !row) dimensions = [1]
  %wide = linalg.broadcast ins(%peaks : !row) outs(%init : !x) dimensions = [1]
  %weights = attn.softmax %x : !x
  %0 = linalg.map ins(%wide, %weights : !x, !x) outs(%init : !x) (%peak: f32, %w: f32, %_: f32) {
    %is_empty = arith.cmpf oeq, %peak, %lowest : f32
    %safe = arith.select %is_empty, %zero, %w : f32
    linalg.yield %safe : f32
  }
  return %0 : !x
}

// CHECK-LABEL: @zeros_for_empty_columns(
// CHECK: arith.cmpf oeq
// CHECK-NEXT: arith.select
func.func @zeros_for_empty_columns(%x: !x, %init: !x) -> !x {
  %zero = arith.constant 0.0 : f32
  %lowest = arith.constant 0xFF800000 : f32
  %start = arith.constant dense<0xFF800000> : !row
  %peaks = linalg.reduce { arith.maximumf } ins(%x : !x) outs(%start : !row) dimensions = [0]
  %wide = linalg.broadcast ins(%peaks : !row) outs(%init : !x) dimensions = [0]
  %weights = attn.softmax %x : !x
  %0 = linalg.map ins(%wide, %weights : !x, !x) outs(%init : !x) (%peak: f32, %w: f32, %_: f32) {
    %is_empty = arith.cmpf oeq, %peak, %lowest : f32
    %safe = arith.select %is_empty, %zero, %w : f32
    linalg.yield %safe : f32
  }
  return %0 : !x
}

// A test of the weights for NaN becomes one of the log-sum-exp, behind the product.

// CHECK-LABEL: @zeros_for_nan(
// CHECK: %[[TOTALS:.*]] = attn.logsumexp %arg0
// CHECK: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: %[[OUT:.*]] = attn.matmul %[[WEIGHTS]], %arg1
// CHECK: linalg.generic {{.*}} ins(%[[OUT]], %[[TOTALS]] :
func.func @zeros_for_nan(%x: !x, %v: !x, %init: !x) -> !x {
  %zero = arith.constant 0.0 : f32
  %weights = linalg.softmax dimension(1) ins(%x : !x) outs(%init : !x) -> !x
  %guarded = linalg.map ins(%weights : !x) outs(%init : !x) (%w: f32, %_: f32) {
    %is_nan = math.isnan %w : f32
    %safe = arith.select %is_nan, %zero, %w : f32
    linalg.yield %safe : f32
  }
  %0 = attn.matmul %guarded, %v : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @zeros_where_another_is_nan(
// CHECK-NOT: attn.logsumexp
// CHECK: %[[GUARDED:.*]] = linalg.generic
// CHECK: math.isnan
// CHECK: attn.matmul %[[GUARDED]]
func.func @zeros_where_another_is_nan(%x: !x, %v: !x, %init: !x) -> !x {
  %zero = arith.constant 0.0 : f32
  %weights = linalg.softmax dimension(1) ins(%x : !x) outs(%init : !x) -> !x
  %guarded = linalg.map ins(%weights, %v : !x, !x) outs(%init : !x) (%w: f32, %y: f32, %_: f32) {
    %is_nan = math.isnan %y : f32
    %safe = arith.select %is_nan, %zero, %w : f32
    linalg.yield %safe : f32
  }
  %0 = attn.matmul %guarded, %v : (!x, !x) -> !x
  return %0 : !x
}

// A graph that looks for the NaN of an empty row still finds it.

// CHECK-LABEL: @looks_for_nan(
// CHECK: attn.logsumexp %arg0
// CHECK: %[[RESTORED:.*]] = linalg.generic
// CHECK: %[[NAN:.*]] = arith.constant 0x7FC00000
// CHECK-NEXT: arith.select %{{.*}}, %[[NAN]]
// CHECK: math.isnan %[[RESTORED]]
func.func @looks_for_nan(%x: !x) -> tensor<4x4xi1> {
  %weights = linalg.softmax dimension(1) ins(%x : !x) outs(%x : !x) -> !x
  %0 = math.isnan %weights : !x
  return %0 : tensor<4x4xi1>
}
