// RUN: attn-opt %s --attn-bufferize --split-input-file \
// RUN:   | FileCheck %s --implicit-check-not=memref.alloc --implicit-check-not=.copy --implicit-check-not=attn.require

// The check and the result's sizes move to the shape function, and attention
// writes straight into the caller's buffer.

// CHECK-LABEL: func.func private @attend.shapes(
// CHECK-SAME:    %[[Q:[^:]*]]: memref<?x64xf32, strided<[?, ?]>>, %{{.*}}) -> index
// CHECK:         attn.require
// CHECK:         %[[QUERIES:.*]] = memref.dim %[[Q]], %c0
// CHECK:         return %[[QUERIES]]
// CHECK-LABEL: func.func @attend(
// CHECK-SAME:    %[[OUT:[^ :]*]]: memref<?x64xf32, strided<[?, ?]>> {attn.name = "context", bufferize.result})
// CHECK-SAME:    attributes {attn.shapes = @attend.shapes}
// CHECK:         attn.attention {{.*}} captures(%{{.*}} : memref<?xi1, strided<[?]>>) outs(%[[OUT]]
// CHECK:           attn.read
!matrix = tensor<?x64xf32>
func.func @attend(%q: !matrix, %k: !matrix, %v: !matrix, %keep: tensor<?xi1>)
    -> (!matrix {attn.name = "context"}) {
  %c0 = arith.constant 0 : index
  %keys = tensor.dim %k, %c0 : !matrix
  %values = tensor.dim %v, %c0 : !matrix
  %same = arith.cmpi eq, %keys, %values : index
  attn.require %same, "{} keys but {} values"(%keys, %values)
  %queries = tensor.dim %q, %c0 : !matrix
  %empty = tensor.empty(%queries) : !matrix
  %out = attn.attention ins(%q, %k, %v : !matrix, !matrix, !matrix)
      captures(%keep : tensor<?xi1>) outs(%empty : !matrix) mask {
  ^bb0(%query: index, %key: index, %table: !attn.table<1, i1>):
    %visible = attn.read %table[%key : index] : !attn.table<1, i1>
    attn.yield %visible : i1
  } -> !matrix
  return %out : !matrix
}

// -----

// A returned argument and a repeated result are the only copies.

// CHECK-LABEL: func.func @several(
// CHECK-SAME:    %[[X:[^:]*]]: {{[^%]*}}%[[S:[^:]*]]: f32
// CHECK-SAME:    %[[A:[^:]*]]: {{[^%]*}}%[[B:[^:]*]]: {{[^%]*}}%[[C:[^:]*]]: {{[^%]*}}%[[D:[^:]*]]: memref<f32>
// CHECK:         linalg.exp ins(%[[X]] {{.*}} outs(%[[A]]
// CHECK:         linalg.copy ins(%[[A]] {{.*}} outs(%[[B]]
// CHECK:         linalg.copy ins(%[[X]] {{.*}} outs(%[[C]]
// CHECK:         linalg.fill ins(%[[S]] {{.*}} outs(%[[D]]
!row = tensor<8xf32>
func.func @several(%x: !row, %s: f32) -> (!row, !row, !row, f32) {
  %empty = tensor.empty() : !row
  %y = linalg.exp ins(%x : !row) outs(%empty : !row) -> !row
  return %y, %y, %x, %s : !row, !row, !row, f32
}

// -----

// An argument is never written, even as a destination.

// CHECK-LABEL: func.func @accumulate(
// CHECK-SAME:    %[[A:[^:]*]]: {{[^%]*}}%[[C:[^:]*]]:
// CHECK:         %[[SUM:.*]] = memref.alloc
// CHECK:         linalg.copy ins(%[[C]] {{.*}} outs(%[[SUM]]
// CHECK:         linalg.matmul {{.*}} outs(%[[SUM]]
// CHECK:         linalg.copy ins(%[[SUM]]
!square = tensor<4x4xf32>
func.func @accumulate(%a: !square, %c: !square) -> !square {
  %sum = linalg.matmul ins(%a, %a : !square, !square) outs(%c : !square) -> !square
  return %sum : !square
}
