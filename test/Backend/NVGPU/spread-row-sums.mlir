// RUN: attn-opt %s --attn-spread-row-sums | FileCheck %s

#all = affine_map<(i, j) -> (i, j)>
#rows = affine_map<(i, j) -> (i)>
#transposed = affine_map<(i, j) -> (j, i)>

// Sixteen threads take turns along a row, and the first adds their total to what was there.

// CHECK-LABEL: @rows
// CHECK: scf.forall
// CHECK: scf.for {{.*}} step %c16
// CHECK-COUNT-4: nvvm.shfl.sync bfly
// CHECK: scf.if
// CHECK-NEXT: memref.load %arg1
// CHECK-NOT: linalg.generic
func.func @rows(%x: memref<?x64xf32>, %sums: memref<?xf32>) {
  linalg.generic {indexing_maps = [#all, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%x : memref<?x64xf32>) outs(%sums : memref<?xf32>) {
  ^bb0(%term: f32, %sum: f32):
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  }
  return
}

// Down a column, neighbouring threads read neighbouring elements already. And a term that depends
// on the sum so far fixes the order.

// CHECK-LABEL: @others
// CHECK-NOT: scf.forall
// CHECK-COUNT-2: linalg.generic
func.func @others(%x: memref<?x?xf32>, %sums: memref<?xf32>) {
  linalg.generic {indexing_maps = [#transposed, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%x : memref<?x?xf32>) outs(%sums : memref<?xf32>) {
  ^bb0(%term: f32, %sum: f32):
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  }
  linalg.generic {indexing_maps = [#all, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%x : memref<?x?xf32>) outs(%sums : memref<?xf32>) {
  ^bb0(%rate: f32, %sum: f32):
    %term = arith.mulf %sum, %rate : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  }
  return
}
