// RUN: attn-opt %s --attn-plan-workspace \
// RUN:   | FileCheck %s --implicit-check-not=memref.alloc --implicit-check-not=memref.dealloc

// The third buffer takes the place of the first, which is dead by then.

// CHECK-LABEL: func.func @chain
// CHECK: %[[BYTES:.*]] = arith.constant 1536 : index
// CHECK: %[[ALL:.*]] = memref.alloc(%{{.*}}) : memref<?xi8>
// CHECK: memref.view %[[ALL]][%[[START:c0.*]]][] : {{.*}} memref<100xf32>
// CHECK: memref.view %[[ALL]][%c1024{{.*}}][] : {{.*}} memref<100xf32>
// CHECK: memref.view %[[ALL]][%[[START]]][] : {{.*}} memref<100xf64>
// CHECK: memref.dealloc %[[ALL]]
func.func @chain() {
  %first = memref.alloc() : memref<100xf32>
  %second = memref.alloc() : memref<100xf32>
  linalg.copy ins(%first : memref<100xf32>) outs(%second : memref<100xf32>)
  memref.dealloc %first : memref<100xf32>
  %third = memref.alloc() : memref<100xf64>
  linalg.copy ins(%second : memref<100xf32>) outs(%third : memref<100xf64>)
  memref.dealloc %second : memref<100xf32>
  memref.dealloc %third : memref<100xf64>
  return
}

// Sizes are worked out ahead of the first buffer.

// CHECK-LABEL: func.func @dynamic
// CHECK: %[[TWICE:.*]] = arith.addi %arg0, %arg0
// CHECK: %[[ALL:.*]] = memref.alloc
// CHECK: memref.view %[[ALL]][%{{.*}}][%arg0]
// CHECK: memref.view %[[ALL]][%{{.*}}][%[[TWICE]]]
// CHECK: memref.dealloc %[[ALL]]
func.func @dynamic(%n: index) {
  %first = memref.alloc(%n) : memref<?xf32>
  memref.dealloc %first : memref<?xf32>
  %twice = arith.addi %n, %n : index
  %second = memref.alloc(%twice) : memref<?xf32>
  memref.dealloc %second : memref<?xf32>
  return
}
