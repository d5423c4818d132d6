// RUN: attn-opt %s --attn-select-entries --attn-fuse | FileCheck %s

!x = tensor<?x8xf32>
!w = tensor<8x8xf32>
!b = tensor<8xf32>

// An epilogue may read the sum twice. It ends before a value that others need.
// CHECK-LABEL: @epilogue
// CHECK:      %[[P:.*]] = attn.product {{.*}} captures(%arg2 :
// CHECK:        attn.read
// CHECK:        math.tanh
// CHECK:        %[[GATED:.*]] = arith.mulf
// CHECK-NEXT:   attn.yield %[[GATED]]
// CHECK:      math.exp %[[P]]
func.func @epilogue(%x: !x, %w: !w, %b: !b) -> (!x, !x) {
  %y = attn.linear %x, %w, %b : (!x, !w, !b) -> !x
  %gate = math.tanh %y : !x
  %gated = arith.mulf %y, %gate : !x
  %more = math.exp %gated : !x
  return %gated, %more : !x, !x
}

// The first two merge, though a use lies between them. The third needs them.
// CHECK-LABEL: @merge
// CHECK:      %[[BOTH:.*]]:2 = attn.product ins(%arg0 : {{.*}}) weights(%arg1, %arg2 :
// CHECK:      %[[SOFT:.*]] = attn.softmax %[[BOTH]]#0
// CHECK:      attn.product ins(%arg0 : {{.*}}) weights(%arg1 : {{.*}}) captures(%[[SOFT]] :
func.func @merge(%x: !x, %w: !w, %u: !w) -> (!x, !x) {
  %first = attn.linear %x, %w : (!x, !w) -> !x
  %soft = attn.softmax %first : !x
  %second = attn.linear %x, %u : (!x, !w) -> !x
  %third = attn.linear %x, %w : (!x, !w) -> !x
  %sum = arith.addf %third, %soft : !x
  return %second, %sum : !x, !x
}

// Widening and transposing the weights costs no copy.
// CHECK-LABEL: @stored_weights
// CHECK-NOT:  {{linalg.transpose|arith.extf}}
// CHECK:      attn.product {{.*}} weights(%arg1 : tensor<8x8xbf16>) {{.*}} {transpose_weights}
func.func @stored_weights(%x: !x, %stored: tensor<8x8xbf16>) -> !x {
  %wide = arith.extf %stored : tensor<8x8xbf16> to !w
  %empty = tensor.empty() : !w
  %w = linalg.transpose ins(%wide : !w) outs(%empty : !w) permutation = [1, 0]
  %y = attn.matmul %x, %w : (!x, !w) -> !x
  return %y : !x
}

// Kernels compute in f32.
// CHECK-LABEL: @double
// CHECK: attn.matmul
func.func @double(%x: tensor<8x8xf64>) -> tensor<8x8xf64> {
  %y = attn.linear %x, %x : (tensor<8x8xf64>, tensor<8x8xf64>) -> tensor<8x8xf64>
  return %y : tensor<8x8xf64>
}

// A product that has loads keeps them, and takes no sibling.
// CHECK-LABEL: @has_loads
// CHECK:      attn.product {{.*}} captures(%arg2 :
// CHECK:      } loads {
// CHECK:        arith.sitofp
// CHECK:      attn.product {{.*}} weights(%arg1 :
func.func @has_loads(%x: tensor<4x8xf32>, %w: !w, %bytes: tensor<8x8xi8>) -> (tensor<4x8xf32>, tensor<4x8xf32>) {
  %none = attn.placeholder() : !w
  %empty = tensor.empty() : tensor<4x8xf32>
  %y = attn.product ins(%x : tensor<4x8xf32>) weights(%none : !w) captures(%bytes : tensor<8x8xi8>)
      outs(%empty : tensor<4x8xf32>) {transpose_weights} epilogues {} loads {}, {
  ^bb0(%n: index, %k: index, %table: !attn.table<2, i8>):
    %byte = attn.read %table[%n, %k : index, index] {attn.clamp} : !attn.table<2, i8>
    %weight = arith.sitofp %byte : i8 to f32
    attn.yield %weight : f32
  } -> tensor<4x8xf32>
  %z = attn.linear %x, %w : (tensor<4x8xf32>, !w) -> tensor<4x8xf32>
  return %y, %z : tensor<4x8xf32>, tensor<4x8xf32>
}
