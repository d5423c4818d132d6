// RUN: attn-opt %s --attn-fuse-recurrences | FileCheck %s
// RUN: attn-opt %s --attn-set-target=target=sm_80 --attn-fuse-recurrences \
// RUN:   | FileCheck %s --check-prefix=GPU

!tokens = tensor<9x2x16xf32>
!heads = tensor<2x9x16xf32>
!state = tensor<2x16x16xf32>

// Views, norms and scales leave no op of their own.
// CHECK-LABEL: @layer
// CHECK-NOT: linalg.transpose
// CHECK: %[[GATE:.*]] = tensor.expand_shape %arg1 {{.*}} into tensor<9x2x1xf32>
// CHECK: attn.linear_attention ins(%arg0, %arg0, %arg0 {{.*}} gate(%[[GATE]] {{.*}} state(%arg2 {{.*}} final(
// CHECK-SAME: delta, gate_layout = array<i64: 1, 0, 2>, key_epsilon = 4.0{{0*}}e+00
// CHECK-SAME: query_layout = array<i64: 1, 0, 2>, query_scale = 5.0{{0*}}e-01
// CHECK: attn.normalize rms
// CHECK-NOT: attn.group_norm
func.func @layer(%x: !tokens, %rates: tensor<9x2xf32>, %state: !state) -> (!heads, !state) {
  %empty = tensor.empty() : !heads
  %heads = linalg.transpose ins(%x : !tokens) outs(%empty : !heads) permutation = [1, 0, 2]
  %norm = attn.group_norm rms %heads axes [2] {epsilon = 0.25} : !heads
  %k = attn.scale %norm by 0.25 : !heads
  %rows = tensor.empty() : tensor<2x9xf32>
  %own = linalg.transpose ins(%rates : tensor<9x2xf32>) outs(%rows : tensor<2x9xf32>) permutation = [1, 0]
  %gate = tensor.expand_shape %own [[0], [1, 2]] output_shape [2, 9, 1] : tensor<2x9xf32> into tensor<2x9x1xf32>
  %sums, %next = attn.recurrence delta %heads, %k, %heads gate %gate from %state {scale = 0.5}
      : (!heads, !heads, !heads, tensor<2x9x1xf32>, !state) -> (!heads, !state)
  %out = attn.group_norm rms %sums axes [2] : !heads
  return %out, %next : !heads, !state
}

// CHECK-LABEL: @unused_state
// CHECK: attn.linear_attention
// CHECK-NOT: final(
func.func @unused_state(%x: !heads) -> !heads {
  %out, %next = attn.recurrence %x, %x, %x : (!heads, !heads, !heads) -> (!heads, !state)
  return %out : !heads
}

// CHECK-LABEL: @double_precision
// CHECK: attn.recurrence {{.*}}attn.not_fused = ["double_precision"
!wide = tensor<4x4xf64>
func.func @double_precision(%x: !wide) -> !wide {
  %out, %next = attn.recurrence %x, %x, %x : (!wide, !wide, !wide) -> (!wide, !wide)
  return %out : !wide
}

// CHECK-LABEL: @convolution
// CHECK: attn.convolve {{.*}} epilogue
// CHECK: math.tanh %{{.*}} : f32
// GPU-LABEL: @convolution
// GPU: attn.convolve
func.func @convolution(%x: !heads, %w: tensor<16x4xf32>) -> !heads {
  %sums, %next = attn.causal_conv channels_last %x, %w
      : (!heads, tensor<16x4xf32>) -> (!heads, tensor<2x16x3xf32>)
  %out = math.tanh %sums : !heads
  return %out : !heads
}
