// RUN: attn-opt %s --attn-expand-for-llvm --split-input-file | FileCheck %s

module attributes {attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "x86-64">} {
  // Upstream cannot cut a dimension into two dynamic sizes.
  // CHECK-LABEL: @two_dynamic_sizes
  // CHECK: memref.reinterpret_cast {{.*}} sizes: [%arg1, %arg2], strides: [%arg2, {{.*}}1]
  func.func @two_dynamic_sizes(%x: memref<?xf32>, %m: index, %n: index) -> memref<?x?xf32> {
    %0 = memref.expand_shape %x [[0, 1]] output_shape [%m, %n] : memref<?xf32> into memref<?x?xf32>
    return %0 : memref<?x?xf32>
  }

  // CHECK-LABEL: @no_instruction
  // CHECK-NOT: {{arith.floordivsi|math.expm1|math.isinf|arith.truncf}}
  // CHECK: llvm.intr.is.fpclass
  // CHECK-NOT: {{arith.floordivsi|math.expm1|math.isinf|arith.truncf}}
  // CHECK: return
  func.func @no_instruction(%i: i32, %j: i32, %x: f32) -> (i32, f32, i1, bf16) {
    %quotient = arith.floordivsi %i, %j : i32
    %power = math.expm1 %x : f32
    %is_infinite = math.isinf %x : f32
    %narrow = arith.truncf %x : f32 to bf16
    return %quotient, %power, %is_infinite, %narrow : i32, f32, i1, bf16
  }
}

// -----

module attributes {attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "znver4">} {
  // CHECK-LABEL: @native_bf16
  // CHECK-NEXT: arith.truncf
  func.func @native_bf16(%x: f32) -> bf16 {
    %narrow = arith.truncf %x : f32 to bf16
    return %narrow : bf16
  }
}
