// RUN: attn-opt %s --attn-embed-ptx | FileCheck %s --implicit-check-not='gpu.{{module|launch|container}}'

// CHECK-DAG: llvm.mlir.global external constant @attn_rt_ptx({{.*}}.target sm_80{{.*}}.entry nothing(
// CHECK-DAG: llvm.mlir.global external constant @attn_rt_chip("sm_80\00")
// CHECK-DAG: llvm.call @attn_rt_launch(
module attributes {
  attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "x86-64", gpu = "sm_80">,
  gpu.container_module
} {
  gpu.module @kernels {
    llvm.func @nothing(%n: i32) attributes {gpu.kernel, nvvm.kernel} {
      llvm.return
    }
  }

  func.func @launch(%blocks: index, %n: i32) {
    %c1 = arith.constant 1 : index
    gpu.launch_func @kernels::@nothing blocks in (%blocks, %c1, %c1) threads in (%c1, %c1, %c1)
        dynamic_shared_memory_size %n args(%n : i32)
    return
  }
}
