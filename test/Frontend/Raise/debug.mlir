// Under --debug-only, each rewrite says why it did not match.
// RUN: attn-opt %s --attn-raise --debug-only=attn-fuse,attn-raise 2>&1 >/dev/null | FileCheck %s
// RUN: attn-opt %s --attn-raise --debug-only=attn-fuse 2>&1 >/dev/null | count 0
// RUN: attn-opt %s --attn-raise 2>&1 >/dev/null | count 0

!x = tensor<4x4xf32>
func.func @rewrites(%a: !x, %rows: tensor<4xf32>) -> (!x, tensor<4xf32>) {
  // CHECK-DAG: attn-raise: {{.*}}debug.mlir:[[@LINE+1]]:8: raise-contraction: matched
  %0 = linalg.matmul ins(%a, %a : !x, !x) outs(%a : !x) -> !x
  // CHECK-DAG: debug.mlir:[[@LINE+2]]:8: raise-contraction: it is not a sum of products along one loop
  // CHECK-DAG: debug.mlir:[[@LINE+1]]:8: raise-copy: it computes or repeats elements
  %1 = linalg.reduce { arith.addf } ins(%a : !x) outs(%rows : tensor<4xf32>) dimensions = [1]
  return %0, %1 : !x, tensor<4xf32>
}
