// RUN: attn-opt %s --attn-distribute | FileCheck %s --check-prefixes=CHECK,CPU --implicit-check-not=linalg.
// RUN: attn-opt %s --attn-set-target=target=sm_80 --attn-distribute | FileCheck %s --check-prefixes=CHECK,GPU --implicit-check-not=linalg.

!matrix = memref<?x?xf32>

// On a CPU the innermost loop runs along the rows of B and C.

// CHECK-LABEL: func.func @matmul(
// CHECK-SAME:    %[[A:.*]]: memref<?x?xf32>, %[[B:.*]]: memref<?x?xf32>, %[[C:.*]]: memref<?x?xf32>)
// CHECK:         scf.forall (%{{[a-z0-9]+}}) in
// CPU:             scf.for %[[I:.*]] =
// CPU:               scf.for %[[K:.*]] =
// CPU:                 scf.for %[[J:.*]] =
// CPU:                   memref.load %[[B]][%[[K]], %[[J]]]
// CPU:                   memref.store %{{.*}}, %[[C]][%[[I]], %[[J]]]
// GPU:             %[[START:.*]] = memref.load %[[C]]
// GPU:             %[[SUM:.*]] = scf.for {{.*}} iter_args(%{{.*}} = %[[START]])
// GPU:             memref.store %[[SUM]], %[[C]]
func.func @matmul(%a: !matrix, %b: !matrix, %c: !matrix) {
  linalg.matmul ins(%a, %b : !matrix, !matrix) outs(%c : !matrix)
  return
}

// A reduction along memory stays innermost, in a register.

// CHECK-LABEL: func.func @row_sums(
// CHECK:         scf.forall
// CHECK:           %[[SUM:.*]] = scf.for {{.*}} iter_args
// CHECK-NOT:         memref.store
// CHECK:             scf.yield
// CHECK:           memref.store %[[SUM]]
func.func @row_sums(%a: !matrix, %sums: memref<?xf32>) {
  linalg.reduce { arith.addf } ins(%a : !matrix) outs(%sums : memref<?xf32>) dimensions = [1]
  return
}

// CHECK-LABEL: func.func @already_in_a_task(
// CHECK:         scf.forall
// CHECK-NOT:       scf.forall
// CHECK:           scf.for
// CHECK:             memref.store
func.func @already_in_a_task(%x: f32, %out: memref<4xf32>) {
  scf.forall (%task) in (1) {
    linalg.fill ins(%x : f32) outs(%out : memref<4xf32>)
  }
  return
}

// Host code does not touch data: the load, and the product that depends on it,
// move into tasks.

// CHECK-LABEL: func.func @scalar(
// CHECK-SAME:    %[[IN:.*]]: memref<f32>, %[[OUT:.*]]: memref<f32>)
// CHECK-NEXT:    %[[SLOT:.*]] = memref.alloc()
// CHECK-NEXT:    scf.forall (%{{.*}}) in (1) {
// CHECK-NEXT:      %[[X:.*]] = memref.load %[[IN]]
// CHECK-NEXT:      memref.store %[[X]], %[[SLOT]]
// CHECK-NEXT:    }
// CHECK-NEXT:    scf.forall (%{{.*}}) in (1) {
// CHECK-NEXT:      %[[Y:.*]] = memref.load %[[SLOT]]
// CHECK-NEXT:      %[[SQUARE:.*]] = arith.mulf %[[Y]], %[[Y]]
// CHECK-NEXT:      memref.store %[[SQUARE]], %[[OUT]]
func.func @scalar(%in: memref<f32>, %out: memref<f32>) {
  %x = memref.load %in[] : memref<f32>
  %square = arith.mulf %x, %x : f32
  memref.store %square, %out[] : memref<f32>
  return
}
