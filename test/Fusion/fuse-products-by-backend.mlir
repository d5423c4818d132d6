// What a product takes in is the back end's to say.
// RUN: attn-opt %s --attn-fuse-products | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: attn-opt %s --attn-set-target=target=sm_80 --attn-fuse-products | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: %python -c "import numpy as np; np.save(r'%t.npy', np.float32([[3, -1], [0.25, 7]]))"
// RUN: %simulate attn-run %s --entry=constant_and_argument --target=sm_80 -i %t.npy %t.npy --check

!x = tensor<2x2xf32>
!w = tensor<2x2xf32>

// CHECK-LABEL: @two_types
// CPU: attn.product {{.*}} weights(%arg1 : tensor<2x2xbf16>)
// GPU: attn.product {{.*}} weights(%{{.*}} : tensor<2x2xf32>)
func.func @two_types(%x: !x, %stored: tensor<2x2xbf16>) -> !x {
  %w = arith.extf %stored : tensor<2x2xbf16> to !w
  %y = attn.matmul %x, %w : (!x, !w) -> !x
  return %y : !x
}

// Only a CPU lays constant weights out, and so keeps them apart from others.
// CHECK-LABEL: @constant_and_argument
// CPU-COUNT-2: attn.product
// GPU: :2 = attn.product
func.func @constant_and_argument(%x: !x, %w: !w) -> (!x, !x) {
  %constant = arith.constant dense<[[1.0, 2.0], [-3.0, 0.5]]> : !w
  %first = attn.matmul %x, %constant : (!x, !w) -> !x
  %second = attn.matmul %x, %w : (!x, !w) -> !x
  return %first, %second : !x, !x
}

// CHECK-LABEL: @transposed_input
// CPU: attn.product ins(%arg0 : {{.*}} {transpose_input}
// GPU: attn.product ins(%transposed :
func.func @transposed_input(%x: !x, %dy: !x) -> !w {
  %empty = tensor.empty() : !x
  %turned = linalg.transpose ins(%x : !x) outs(%empty : !x) permutation = [1, 0]
  %dw = attn.matmul %turned, %dy : (!x, !x) -> !w
  return %dw : !w
}
