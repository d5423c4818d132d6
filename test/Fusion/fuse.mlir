// RUN: attn-opt %s --attn-fuse=require-fusion | FileCheck %s --implicit-check-not=attn.matmul

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>

// Positive constants on Q, on K and on the scores all end up in `scale`.
// CHECK-LABEL: @scales
// CHECK: attn.attention ins(%arg0, %arg1, %arg2 : {{.*}} {scale = 3.000000e+00 : f64} -> tensor
func.func @scales(%q: !x, %k: !x, %v: !x) -> !x {
  %q2 = attn.scale %q by 2.0 : !x
  %k2 = attn.scale %k by 0.5 : !x
  %dots = attn.matmul %q2, %k2 transpose_rhs : (!x, !x) -> !s
  %scaled = attn.scale %dots by 3.0 : !s
  %p = attn.softmax %scaled : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// The mask moves out from under a later positive scale and a bias.
// CHECK-LABEL: @peeled
// CHECK: captures(%arg3 : tensor<?xf32>) {{.*}} {scale = 5.000000e-01 : f64} score {
// CHECK-NEXT: ^bb0(%[[S:.*]]: f32, %{{.*}}: index, %[[J:.*]]: index, %[[T:.*]]: !attn.table<1, f32>):
// CHECK-NEXT: %[[BIAS:.*]] = attn.read %[[T]][%[[J]] : index]
// CHECK-NEXT: %[[SUM:.*]] = arith.addf %[[S]], %[[BIAS]]
// CHECK-NEXT: attn.yield %[[SUM]]
// CHECK-NEXT: } mask {
// CHECK-NEXT: ^bb0(%[[I:.*]]: index, %[[J:.*]]: index, %{{.*}}):
// CHECK-NEXT: %[[PAST:.*]] = arith.cmpi sle, %[[J]], %[[I]]
// CHECK-NEXT: attn.yield %[[PAST]]
func.func @peeled(%q: !x, %k: !x, %v: !x, %bias: tensor<?xf32>) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %masked = attn.mask %dots causal top_left : !s
  %scaled = attn.scale %masked by 0.5 : !s
  %spread = linalg.broadcast ins(%bias : tensor<?xf32>) outs(%dots : !s) dimensions = [0]
  %biased = arith.addf %scaled, %spread : !s
  %p = attn.softmax %biased : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// tanh(−inf) is −1, so this mask hides nothing.
// CHECK-LABEL: @not_peeled
// CHECK: score {
// CHECK: arith.select
// CHECK: math.tanh
// CHECK-NOT: mask
func.func @not_peeled(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %masked = attn.mask %dots causal top_left : !s
  %capped = math.tanh %masked : !s
  %p = attn.softmax %capped : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// A bias that was made from a boolean becomes that boolean again.
// CHECK-LABEL: @boolean_bias
// CHECK: captures(%arg3 : tensor<6xi1>) outs({{.*}}) mask {
// CHECK-NEXT: ^bb0
// CHECK-NEXT: %[[KEEP:.*]] = attn.read
// CHECK-NEXT: attn.yield %[[KEEP]]
func.func @boolean_bias(%q: !x, %k: !x, %v: !x, %keep: tensor<6xi1>) -> !x {
  %zero = arith.constant dense<0.0> : tensor<6xf32>
  %hidden = arith.constant dense<0xFF800000> : tensor<6xf32>
  %row = arith.select %keep, %zero, %hidden : tensor<6xi1>, tensor<6xf32>
  %bias = tensor.expand_shape %row [[0, 1]] output_shape [1, 6]
      : tensor<6xf32> into tensor<1x6xf32>
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %masked = attn.mask %dots add %bias : !s, tensor<1x6xf32>
  %p = attn.softmax %masked : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// Scores of 16 bits are computed in f32, and K needs no transposed copy.
!h = tensor<?x?xf16>
// CHECK-LABEL: @half
// CHECK: attn.attention {{.*}}key_layout = array<i64: 1, 0>{{.*}} score {
// CHECK-NEXT: ^bb0(%[[S:.*]]: f32,
// CHECK-NEXT: %[[CAPPED:.*]] = math.tanh %[[S]] : f32
// CHECK-NEXT: attn.yield %[[CAPPED]]
func.func @half(%q: !h, %kt: !h, %v: !h) -> !h {
  %dots = attn.matmul %q, %kt : (!h, !h) -> !h
  %capped = math.tanh %dots : !h
  %p = attn.softmax %capped : !h
  %out = attn.matmul %p, %v : (!h, !h) -> !h
  return %out : !h
}

// Returned weights are computed beside the fused op.
// CHECK-LABEL: @weights
// CHECK: attn.product
// CHECK: %[[P:.*]] = attn.softmax
// CHECK: %[[FUSED:.*]]:2 = attn.attention
// CHECK: return %[[FUSED]]#0, %[[FUSED]]#1, %[[P]]
func.func @weights(%q: !x, %k: !x, %v: !x) -> (!x, tensor<?xf32>, !s) {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %lse = attn.logsumexp %dots : !s -> tensor<?xf32>
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out, %lse, %p : !x, tensor<?xf32>, !s
}
