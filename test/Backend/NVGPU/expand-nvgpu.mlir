// RUN: attn-opt %s --attn-expand-nvgpu --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @on_the_host
// CHECK-NEXT: math.exp2
func.func @on_the_host(%x: f32) -> f32 {
  %0 = math.exp2 %x : f32
  return %0 : f32
}

// CHECK-LABEL: gpu.module
// CHECK-NOT: {{math.(exp2|sqrt|erf)|arith.remf}}
// CHECK: ex2.approx
// CHECK-NOT: {{math.(exp2|sqrt|erf)|arith.remf}}
// CHECK: gpu.return
gpu.module @kernels {
  gpu.func @functions(%x: f32, %out: memref<f32>) kernel {
    %power = math.exp2 %x : f32
    %root = math.sqrt %power : f32
    %error = math.erf %root : f32
    %rest = arith.remf %error, %x : f32
    memref.store %rest, %out[] : memref<f32>
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @needs_libdevice(%x: f64, %out: memref<f64>) kernel {
    // expected-error @+1 {{math.sin on 'f64' is not supported on a GPU}}
    %sine = math.sin %x : f64
    memref.store %sine, %out[] : memref<f64>
    gpu.return
  }
}
