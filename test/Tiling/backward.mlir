// RUN: attn-opt %s --attn-tile=schedule=backward.query_tile=32,backward.key_tile=16,key_tile=8 \
// RUN:   | FileCheck %s

!q = memref<64x4x48x8xf32>
!k = memref<64x1x48x8xf32>

// With enough matrices, a task sums over a group of heads and nothing is copied.
// CHECK-LABEL: @grouped
// CHECK-NOT: memref.alloc
// CHECK: scf.forall (%{{.*}}) in (64) {
// CHECK: attn.partial_backward {{.*}} dq(%arg2 {{.*}} dk(%arg3 {{.*}} {adds, {{.*}} query_tile = 32, key_tile = 16
// CHECK-NOT: arith.addf
func.func @grouped(%q: !q, %k: !k, %dq: !q, %dk: !k) {
  attn.attention_backward ins(%q, %k, %k, %q : !q, !k, !k, !q) dq(%dq : !q) dk(%dk : !k)
  return
}

!x = memref<8192x8xbf16>

// One head is cut into 3 shares of queries and 6 of keys, in each of which 4 tasks
// take turns. Each share of keys has a dQ in f32, and those are added up in order
// and then rounded.
// CHECK-LABEL: @one_head
// CHECK: %[[FIRST:.*]] = memref.alloc() : memref<8192x8xf32>
// CHECK: %[[OTHERS:.*]] = memref.alloc() : memref<5x8192x8xf32>
// CHECK: scf.for %{{.*}} to %c4
// CHECK-NEXT: scf.forall (%{{.*}}) in (72) {
// CHECK: attn.partial_backward
// CHECK: ins(%[[OTHERS]] {{.*}} outs(%[[FIRST]]
// CHECK: arith.addf
// CHECK: ins(%[[FIRST]] {{.*}} outs(%arg1
// CHECK: arith.truncf
func.func @one_head(%x: !x, %dq: !x) {
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dq(%dq : !x)
  return
}

!batch = memref<8x2048x8xf32>
!bias = memref<2048x2048xf32>

// A bias that the batch shares is not copied: each task takes the whole batch
// through a block of it.
// CHECK-LABEL: @shared_bias
// CHECK-NOT: memref.alloc
// CHECK: scf.forall (%{{.*}}) in (64) {
// CHECK: attn.partial_backward {{.*}} sums(%arg1
// CHECK: attn.accumulate %{{.*}} into 0[%{{.*}}, %{{.*}} : i32, i32]
func.func @shared_bias(%x: !batch, %sum: !bias) {
  attn.attention_backward ins(%x, %x, %x, %x : !batch, !batch, !batch, !batch) sums(%sum : !bias)
  derivative {
  ^bb0(%product: f32, %ds: f32, %p: f32, %dw: f32, %b: index, %i: index, %j: index):
    attn.accumulate %ds into 0[%i, %j : index, index]
    attn.yield %ds : f32
  }
  return
}
