// RUN: attn-opt %s --attn-lower-cpu | FileCheck %s --implicit-check-not='attn.{{partial|product}}'

!m = memref<64x16xf32>
module attributes {attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "haswell">} {
  // CHECK-LABEL: @lanes
  // CHECK: scf.for
  // CHECK: fma {{.*}} : vector<8xf32>
  // CHECK: return
  func.func @lanes(%q: !m, %k: !m, %v: !m, %out: !m, %first: index, %queries: index,
      %steps: index) {
    attn.partial ins(%q, %k, %v : !m, !m, !m) outs(%out : !m)
        at [%first] queries %queries steps %steps
        {scale = 1.0, schedule = #attn.cpu_schedule<key_loop = lanes, query_tile = 16, key_tile = 64, register_rows = 2>} keys {
    ^bb0(%step: i32):
      %begin = arith.constant 0 : i32
      %end = arith.constant 64 : i32
      %unmasked = arith.constant true
      attn.yield %begin, %end, %unmasked : i32, i32, i1
    }
    return
  }

  // CHECK-LABEL: @dots
  // CHECK: fma {{.*}} : vector<8xf32>
  // CHECK: vector.shuffle
  // CHECK: return
  func.func @dots(%q: !m, %k: !m, %v: !m, %out: !m, %first: index, %queries: index,
      %steps: index) {
    attn.partial ins(%q, %k, %v : !m, !m, !m) outs(%out : !m)
        at [%first] queries %queries steps %steps
        {scale = 1.0, schedule = #attn.cpu_schedule<key_loop = dots, query_tile = 4, key_tile = 64, register_rows = 2>} keys {
    ^bb0(%step: i32):
      %begin = arith.constant 0 : i32
      %end = arith.constant 64 : i32
      %unmasked = arith.constant true
      attn.yield %begin, %end, %unmasked : i32, i32, i1
    }
    return
  }

  // CHECK-LABEL: @product
  // CHECK: scf.forall
  // CHECK: fma {{.*}} : vector<8xf32>
  func.func @product(%x: !m, %w: memref<16x16xf32>, %out: !m) {
    attn.product ins(%x : !m) weights(%w : memref<16x16xf32>) outs(%out : !m) epilogues {}
    return
  }
}
