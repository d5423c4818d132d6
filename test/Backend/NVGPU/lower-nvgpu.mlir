// RUN: attn-opt %s --attn-lower-nvgpu | FileCheck %s --implicit-check-not=attn.partial --implicit-check-not=scf.forall

!m = memref<64x64xf16>
module attributes {attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "x86-64", gpu = "sm_90a">} {
  // CHECK-LABEL: func.func @elements
  // CHECK: gpu.launch_func @attn.kernels::@attn_elements_elements
  func.func @elements(%x: memref<?xf32>, %count: index, %number: f32) {
    scf.forall (%i) in (%count) {
      memref.store %number, %x[%i] : memref<?xf32>
    }
    return
  }

  // CHECK-LABEL: func.func @attend
  // CHECK: gpu.launch_func @attn.kernels::@attn_attend_mma {{.*}} dynamic_shared_memory_size
  func.func @attend(%q: !m, %k: !m, %v: !m, %out: !m, %first: index, %queries: index,
      %steps: index, %tasks: index) {
    scf.forall (%task) in (%tasks) {
      attn.partial ins(%q, %k, %v : !m, !m, !m) outs(%out : !m)
          at [%first] queries %queries steps %steps
          {scale = 1.0, schedule = #attn.mma_schedule<query_tile = 64, key_tile = 64, warps = 4, stages = 1>} keys {
      ^bb0(%step: i32):
        %begin = arith.constant 0 : i32
        %end = arith.constant 64 : i32
        %unmasked = arith.constant true
        attn.yield %begin, %end, %unmasked : i32, i32, i1
      }
    }
    return
  }

  // CHECK-LABEL: gpu.module @attn.kernels
  // CHECK: gpu.func @attn_elements_elements
  // CHECK: memref.store
  // CHECK: gpu.func @attn_attend_mma
  // CHECK: nvvm.cp.async.shared.global
  // CHECK: nvvm.ldmatrix
  // CHECK: nvvm.mma.sync
}
