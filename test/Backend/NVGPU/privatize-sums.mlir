// RUN: attn-opt %s --attn-privatize-sums | FileCheck %s

!m = memref<4x160x64xf16>

// A slope, a gate of the keys, a table of distances and a dense bias.

// CHECK-LABEL: @sums
// CHECK: attn.attention_backward
// CHECK-SAME: sums({{.*}} : memref<4x160xf32>, memref<4x160xf32>, memref<4x10x9xf32>, memref<4x160x160xf32>)
// CHECK: ^bb0({{.*}}: f32, %[[H:[a-z0-9]+]]: index, %[[I:[a-z0-9]+]]: index, %[[J:[a-z0-9]+]]: index):
// CHECK: accumulate %{{.*}} into 0[%[[H]], %[[I]] :
// CHECK: accumulate %{{.*}} into 1[%[[H]], %[[J]] :
// CHECK: %[[DISTANCE:.*]] = arith.subi %[[J]], %[[I]]
// CHECK: %[[WARP:.*]] = arith.divui %[[I]], %c16
// CHECK: accumulate %{{.*}} into 2[%[[H]], %[[WARP]], %[[DISTANCE]] :
// CHECK: accumulate %{{.*}} into 3[%[[H]], %[[I]], %[[J]] :

// Many terms meet in a slope and in a distance, so those are summed in two rounds.

// CHECK-COUNT-2: scf.forall
// CHECK-NOT: scf.forall
// CHECK-COUNT-4: linalg.generic
// CHECK: arith.truncf
func.func @sums(%x: !m, %slopes: memref<4xf32>, %gates: memref<160xf32>, %table: memref<9xf32>,
                %bias: memref<160x160xf16>) {
  attn.attention_backward ins(%x, %x, %x, %x : !m, !m, !m, !m)
      sums(%slopes, %gates, %table, %bias
           : memref<4xf32>, memref<160xf32>, memref<9xf32>, memref<160x160xf16>)
  derivative {
  ^bb0(%product: f32, %ds: f32, %p: f32, %dw: f32, %head: index, %query: index, %key: index):
    attn.accumulate %ds into 0[%head : index]
    attn.accumulate %ds into 1[%key : index]
    %distance = arith.subi %key, %query : index
    attn.accumulate %ds into 2[%distance : index]
    attn.accumulate %ds into 3[%query, %key : index, index]
    attn.yield %ds : f32
  }
  return
}
