// The size of a result is known without computing it.
// RUN: attn-opt %s --resolve-ranked-shaped-type-result-dims --canonicalize --cse | FileCheck %s

// CHECK-LABEL: @matmul
// CHECK-DAG: %[[BATCH:.*]] = tensor.dim %arg1, %c0
// CHECK-DAG: %[[HEADS:.*]] = tensor.dim %arg0, %c1
// CHECK-DAG: %[[KEYS:.*]] = tensor.dim %arg1, %c2
// CHECK-NOT: attn.
// CHECK: return %[[BATCH]], %[[HEADS]], %[[KEYS]]
func.func @matmul(%q: tensor<1x?x?x8xf32>, %k: tensor<?x?x?x8xf32>)
    -> (index, index, index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %s = attn.matmul %q, %k transpose_rhs grouped
      : (tensor<1x?x?x8xf32>, tensor<?x?x?x8xf32>) -> tensor<?x?x?x?xf32>
  %p = attn.softmax %s : tensor<?x?x?x?xf32>
  %batch = tensor.dim %p, %c0 : tensor<?x?x?x?xf32>
  %heads = tensor.dim %p, %c1 : tensor<?x?x?x?xf32>
  %keys = tensor.dim %p, %c3 : tensor<?x?x?x?xf32>
  return %batch, %heads, %keys : index, index, index
}

// CHECK-LABEL: @paged
// CHECK: %[[PAGES:.*]] = tensor.dim %arg1, %c1
// CHECK: %[[TOKENS:.*]] = arith.muli %[[PAGES]], %c16
// CHECK: return %[[TOKENS]]
func.func @paged(%cache: tensor<?x2x16x8xf32>, %table: tensor<?x?xi32>) -> index {
  %c2 = arith.constant 2 : index
  %k = attn.paged %cache, %table
      : (tensor<?x2x16x8xf32>, tensor<?x?xi32>) -> tensor<?x2x?x8xf32>
  %tokens = tensor.dim %k, %c2 : tensor<?x2x?x8xf32>
  return %tokens : index
}
