// A product stores its heads in the cache that they are appended to.
// RUN: attn-opt %s --attn-select-entries --attn-expand-layers --attn-fuse-products | FileCheck %s
// RUN: attn-compile %s --entry=two_positions --emit=fused -o %t.mlir
// RUN: attn-opt %t.mlir --attn-lower-reference | FileCheck %s --check-prefix=REFERENCE

!x = tensor<3x8xf32>
!w = tensor<8x8xf32>
!rows = tensor<2x3x4xf32>
!cache = tensor<2x?x4xf32>

// A product has one operand for positions.
// CHECK-LABEL: @two_positions
// CHECK: %[[CACHE:.*]] = linalg.copy {attn.cache} ins(%arg3 :
// CHECK: attn.product {{.*}} at(%arg5 : index) outs(%[[CACHE]], %{{.*}} : tensor<2x?x4xf32>, tensor<3x8xf32>)
// CHECK: attn.append {{.*}} at(%arg6
// REFERENCE: attn.split_heads
// REFERENCE: attn.append
func.func @two_positions(%x: !x, %wk: !w, %wv: !w, %keys: !cache, %values: !cache,
    %first: index, %second: index) -> (!cache, !cache) {
  %xk = attn.linear %x, %wk : (!x, !w) -> !x
  %xv = attn.linear %x, %wv : (!x, !w) -> !x
  %k = attn.split_heads %xk into 2 : !x -> !rows
  %v = attn.split_heads %xv into 2 : !x -> !rows
  %0 = attn.append %k to %keys at(%first : index) : !rows, !cache
  %1 = attn.append %v to %values at(%second : index) : !rows, !cache
  return %0, %1 : !cache, !cache
}

// The second append needs the first, which needs the product.
// CHECK-LABEL: @one_cache_twice
// CHECK: %[[FIRST:.*]]:2 = attn.product {{.*}} at(
// CHECK: attn.append %{{.*}} to %[[FIRST]]#0
func.func @one_cache_twice(%x: !x, %wk: !w, %wv: !w, %cache: !cache, %at: index) -> !cache {
  %xk = attn.linear %x, %wk : (!x, !w) -> !x
  %xv = attn.linear %x, %wv : (!x, !w) -> !x
  %k = attn.split_heads %xk into 2 : !x -> !rows
  %v = attn.split_heads %xv into 2 : !x -> !rows
  %0 = attn.append %k to %cache at(%at : index) : !rows, !cache
  %1 = attn.append %v to %0 at(%at : index) : !rows, !cache
  return %1 : !cache
}

// CHECK-LABEL: @rows_are_read
// CHECK: attn.append
func.func @rows_are_read(%x: !x, %w: !w, %cache: !cache, %at: index) -> (!cache, !rows) {
  %xk = attn.linear %x, %w : (!x, !w) -> !x
  %k = attn.split_heads %xk into 2 : !x -> !rows
  %0 = attn.append %k to %cache at(%at : index) : !rows, !cache
  return %0, %k : !cache, !rows
}
