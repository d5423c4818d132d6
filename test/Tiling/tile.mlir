// RUN: attn-opt %s --attn-tile=schedule=query_tile=32,key_tile=16,decode.query_tile=4 \
// RUN:   | FileCheck %s

!q = tensor<2x64x8xf32>
!k = tensor<2x?x8xf32>

// Static sizes decide against decoding. Without a mask every tile is unmasked.
// CHECK-LABEL: @plain
// CHECK-NOT: scf.if
// CHECK: scf.forall (%{{.*}}) in (4) {
// CHECK: attn.partial {{.*}} query_tile = 32, key_tile = 16
// CHECK: attn.yield %{{.*}}, %{{.*}}, %true
// CHECK-NOT: attn.partial
func.func @plain(%q: !q, %k: !k, %v: !k) -> !q {
  %out = attn.attention ins(%q, %k, %v : !q, !k, !k) outs(%q : !q) -> !q
  return %out : !q
}

// Intervals need no table, and the mask is computed in 32 bits.
// CHECK-LABEL: @causal
// CHECK: scf.forall
// CHECK-NOT: memref.load
// CHECK: attn.partial
// CHECK: %[[END:.*]] = arith.minsi
// CHECK-NEXT: %[[UNMASKED:.*]] = arith.cmpi sle, %[[END]]
// CHECK-NEXT: attn.yield %{{.*}}, %[[END]], %[[UNMASKED]]
// CHECK-NEXT: } mask {
// CHECK-NOT: i64
// CHECK: arith.addi {{.*}} : i32
// CHECK: arith.cmpi sle, {{.*}} : i32
// CHECK-NOT: scf.forall
func.func @causal(%q: !q, %k: !k, %v: !k) -> !q {
  %c1 = arith.constant 1 : index
  %queries = arith.constant 64 : index
  %keys = tensor.dim %k, %c1 : !k
  %offset = arith.subi %keys, %queries : index
  %out = attn.attention ins(%q, %k, %v : !q, !k, !k) captures(%offset : index) outs(%q : !q) mask {
  ^bb0(%h: index, %i: index, %j: index, %n: index):
    %last = arith.addi %i, %n : index
    %past = arith.cmpi sle, %j, %last : index
    attn.yield %past : i1
  } -> !q
  return %out : !q
}

// One list of tiles serves both heads and both tiles of queries.
// CHECK-LABEL: @padding
// CHECK: %[[LISTS:.*]] = memref.alloc(%c1{{.*}}) : memref<?x?x2xi32>
// CHECK: scf.forall (%{{.*}}) in (1) {
// CHECK: memref.store %{{.*}}, %[[LISTS]]
// CHECK: scf.forall (%{{.*}}) in (4) {
// CHECK: attn.partial
// CHECK: memref.load %[[LISTS]]
func.func @padding(%q: !q, %k: !k, %v: !k, %keep: tensor<?xi1>) -> !q {
  %out = attn.attention ins(%q, %k, %v : !q, !k, !k)
      captures(%keep : tensor<?xi1>) outs(%q : !q) mask {
  ^bb0(%h: index, %i: index, %j: index, %table: !attn.table<1, i1>):
    %real = attn.read %table[%j : index] : !attn.table<1, i1>
    attn.yield %real : i1
  } -> !q
  return %out : !q
}

// With queries for up to three quarters of a decode tile, heads share a tile and
// the keys are split and merged. More rows than that do so only if there are
// splits, as heads share the tiles of prefill too.
!x = tensor<?x?x8xf32>
// CHECK-LABEL: @decode
// CHECK: %[[FEW:.*]] = arith.cmpi sle, %{{.*}}, %c3
// CHECK: %[[FEW_ROWS:.*]] = arith.cmpi sle, %{{.*}}, %c3
// CHECK: %[[EITHER:.*]] = arith.ori %[[FEW_ROWS]],
// CHECK: %[[DECODES:.*]] = arith.andi %[[FEW]], %[[EITHER]]
// CHECK: scf.if %[[DECODES]] {
// CHECK: attn.partial {{.*}} outs(%{{.*}} : memref<?x?x?x8xf32>) statistics({{.*}} heads {{.*}} query_tile = 4
// CHECK: linalg.generic
// CHECK: } else {
// CHECK: attn.partial {{.*}} outs(%{{.*}} : memref<?x?x8xf32>) at{{.*}} heads {{.*}} query_tile = 32
func.func @decode(%q: !x, %k: !x, %v: !x) -> !x {
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%q : !x) -> !x
  return %out : !x
}
