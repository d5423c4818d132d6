// RUN: attn-opt %s --attn-align-operands | FileCheck %s

// Each call chooses between an operand and a dense copy of it. Only the output is copied back.

!m = memref<?x64xf16, strided<[?, ?]>>

// CHECK-LABEL: @attention
// CHECK: %[[Q:[0-9]+]] = arith.select %[[ODD:[0-9]+]], %[[COPY:.*]], %{{.*}} : memref<?x64xf16, strided<[?, 1], offset: ?>>
// CHECK-NEXT: scf.if %[[ODD]]
// CHECK-NEXT: linalg.copy ins(%arg0 {{.*}} outs(%[[COPY]]
// CHECK: linalg.copy ins(%arg1
// CHECK: linalg.copy ins(%arg2
// CHECK-NOT: linalg.copy
// CHECK: attn.attention ins(%[[Q]],
// CHECK-NEXT: scf.if
// CHECK-NEXT: linalg.copy {{.*}} outs(%arg3
func.func @attention(%q: !m, %k: !m, %v: !m, %out: !m) {
  attn.attention ins(%q, %k, %v : !m, !m, !m) outs(%out : !m)
  return
}

// A product stores its results wherever they lie.

// CHECK-LABEL: @product
// CHECK-COUNT-2: linalg.copy
// CHECK: attn.product {{.*}} outs(%arg2
// CHECK-NOT: linalg.copy
func.func @product(%x: !m, %w: memref<64x64xf16>, %out: !m) {
  attn.product ins(%x : !m) weights(%w : memref<64x64xf16>) outs(%out : !m) epilogues {}
  return
}
