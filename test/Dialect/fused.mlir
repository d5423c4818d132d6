// Every part of attn.attention survives text, generic text and bytecode.
// RUN: attn-opt %s | attn-opt | FileCheck %s
// RUN: attn-opt %s --mlir-print-op-generic | attn-opt | FileCheck %s
// RUN: attn-opt %s --emit-bytecode | attn-opt | FileCheck %s

!x = tensor<4x8xf32>
!row = tensor<4xf32>

// CHECK-LABEL: @weighted
// CHECK: captures(%arg1 : f32) {{.*}} {key_layout = array<i64: 0, 1>, scale = 2.5{{.*}}} weight {
// CHECK: arith.mulf
// CHECK: } epilogue {
// CHECK: attn.normalize rms
func.func @weighted(%x: !x, %gain: f32) -> !x {
  %0 = attn.attention ins(%x, %x, %x : !x, !x, !x) captures(%gain : f32) outs(%x : !x)
      {key_layout = array<i64: 0, 1>, scale = 0.25} weight {
  ^bb0(%w: f32, %i: index, %j: index, %g: f32):
    %y = arith.mulf %w, %g : f32
    attn.yield %y : f32
  } epilogue {
  ^bb0(%y: f32, %i: index, %c: index):
    %z = attn.normalize rms %y {groups = 1, epsilon = 1.0e-5}
    attn.yield %z : f32
  } -> !x
  return %0 : !x
}

// CHECK-LABEL: @reduced
// CHECK: reduction max {segments = array<i64: 3, 5>, unnormalized} score {
// CHECK: attn.yield %arg3, %arg2
func.func @reduced(%x: !x, %row: !row) -> !row {
  %0:2 = attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x, %row : !x, !row)
      reduction max {segments = array<i64: 3, 5>, unnormalized} score {
  ^bb0(%a: f32, %b: f32, %i: index, %j: index):
    attn.yield %b, %a : f32, f32
  } -> !x, !row
  return %0#1 : !row
}

// Version 1 of the dialect wrote three regions.
// CHECK-LABEL: @three_regions
// CHECK: attn.attention ins({{[^)]*}}) outs({{[^)]*}}) -> tensor
func.func @three_regions(%x: !x) -> !x {
  %0 = "attn.attention"(%x, %x, %x, %x) <{operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1>}>
      ({}, {}, {}) : (!x, !x, !x, !x) -> !x
  return %0 : !x
}
