// Which form each spelling gets. Numerical/retention.py runs them.
// RUN: attn-opt %s --attn-fuse --verify-diagnostics | FileCheck %s

!heads = tensor<?x4x?x8xf32>
!scores = tensor<?x4x?x?xf32>
!state = tensor<?x4x8x8xf32>
!joined = tensor<?x?x32xf32>
!gamma = tensor<4xf32>

module attributes {attn.standalone} {

// CHECK-LABEL: func @layer
// CHECK-NOT: attn.{{matmul|group_norm|read_state|update_state}}
// CHECK: %[[BOTH:.*]]:2 = attn.linear_attention {{.*}} state(%arg3
// CHECK-SAME: key_scale = 5.0{{.*}}e-01{{.*}}, output_layout = array<i64: 0, 2, 1, 3>
// CHECK: } epilogue {
// CHECK: %[[NORMED:.*]] = attn.normalize rms {{.*}} groups = 2
// CHECK: %[[GATE:.*]] = attn.read
// CHECK: arith.mulf %[[NORMED]], %[[GATE]]
// CHECK: %[[OUT:.*]] = tensor.collapse_shape %[[BOTH]]#0
// CHECK: return %[[OUT]], %[[BOTH]]#1
func.func @layer(%q: !heads, %raw: !heads, %v: !heads, %state: !state,
    %gamma: !gamma, %gate: !joined) -> (!joined, !state) {
  %k = attn.scale %raw by 0.5 : !heads
  // expected-remark @+2 {{fused into a retention in linear time, from a state, to a state}}
  // expected-remark @+1 {{takes the norm within the same kernel}}
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %weights = attn.decay %dots by %gamma causal top_left : !scores, !gamma
  %recent = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  %earlier = attn.read_state %q, %state by %gamma : (!heads, !state, !gamma) -> !heads
  %sums = arith.addf %earlier, %recent : !heads
  %next = attn.update_state %k, %v by %gamma from %state
      : (!heads, !heads, !gamma, !state) -> !state
  %joined = attn.concat_heads %sums : !heads -> !joined
  %normed = attn.group_norm rms %joined axes [2] groups 8 : !joined
  %out = arith.mulf %normed, %gate : !joined
  return %out, %next : !joined, !state
}

// A state with another γ is not the kernel's, and a group spans two heads.
// CHECK-LABEL: func @strangers
// CHECK: attn.linear_attention
// CHECK-NOT: attn.normalize
// CHECK-DAG: attn.update_state
// CHECK-DAG: attn.group_norm
func.func @strangers(%q: !heads, %k: !heads, %v: !heads, %gamma: !gamma,
    %other: !gamma) -> (!joined, !state) {
  // expected-remark-re @+1 {{in linear time{{$}}}}
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %weights = attn.decay %dots by %gamma causal top_left : !scores, !gamma
  %sums = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  %next = attn.update_state %k, %v by %other : (!heads, !heads, !gamma) -> !state
  %joined = attn.concat_heads %sums : !heads -> !joined
  %out = attn.group_norm %joined axes [2] groups 2 : !joined
  return %out, %next : !joined, !state
}

// CHECK-LABEL: func @one_token
// CHECK-NOT: attn.{{matmul|read_state|update_state}}
func.func @one_token(%x: tensor<1x8xf32>, %state: tensor<8x8xf32>, %gamma: f32)
    -> (tensor<1x8xf32>, tensor<8x8xf32>) {
  // expected-remark @+1 {{in linear time, from a state, to a state}}
  %dots = attn.matmul %x, %x transpose_rhs : (tensor<1x8xf32>, tensor<1x8xf32>) -> tensor<1x1xf32>
  %weights = attn.decay %dots by %gamma causal top_left : tensor<1x1xf32>, f32
  %recent = attn.matmul %weights, %x : (tensor<1x1xf32>, tensor<1x8xf32>) -> tensor<1x8xf32>
  %earlier = attn.read_state %x, %state by %gamma
      : (tensor<1x8xf32>, tensor<8x8xf32>, f32) -> tensor<1x8xf32>
  %out = arith.addf %recent, %earlier : tensor<1x8xf32>
  %next = attn.update_state %x, %x by %gamma from %state
      : (tensor<1x8xf32>, tensor<1x8xf32>, f32, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %out, %next : tensor<1x8xf32>, tensor<8x8xf32>
}

// exp(i·r − j·r), with the future hidden inside the exponent.
// CHECK-LABEL: func @difference
// CHECK: attn.linear_attention
func.func @difference(%q: !heads, %k: !heads, %v: !heads, %rate: f32) -> !heads {
  // expected-remark @+1 {{in linear time}}
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %weights = linalg.map ins(%dots : !scores) outs(%dots : !scores) (%s: f32, %unused: f32) {
    %i = linalg.index 2 : index
    %j = linalg.index 3 : index
    %i32 = arith.index_cast %i : index to i32
    %j32 = arith.index_cast %j : index to i32
    %fi = arith.sitofp %i32 : i32 to f32
    %fj = arith.sitofp %j32 : i32 to f32
    %ri = arith.mulf %fi, %rate : f32
    %rj = arith.mulf %rate, %fj : f32
    %exponent = arith.subf %ri, %rj : f32
    %future = arith.cmpf olt, %fi, %fj : f32
    %never = arith.constant 0xFF800000 : f32
    %masked = arith.select %future, %never, %exponent : f32
    %d = math.exp %masked : f32
    %w = arith.mulf %s, %d : f32
    linalg.yield %w : f32
  }
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}

// CHECK-LABEL: func @padded
// CHECK: attn.attention {{.*}}unnormalized
// CHECK: } mask {
func.func @padded(%q: !heads, %k: !heads, %v: !heads, %gamma: !gamma,
    %keep: tensor<?x4x?x?xi1>) -> !heads {
  // expected-remark @+1 {{in quadratic time: the mask is not just causal}}
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %decayed = attn.decay %dots by %gamma causal top_left : !scores, !gamma
  %flags = arith.uitofp %keep : tensor<?x4x?x?xi1> to !scores
  %weights = arith.mulf %decayed, %flags : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}

// CHECK-LABEL: func @squared
// CHECK: attn.attention {{.*}}unnormalized
func.func @squared(%q: !heads, %k: !heads, %v: !heads, %gamma: !gamma) -> !heads {
  // expected-remark @+1 {{in quadratic time: the scores are not linear in Q Kᵀ}}
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %squares = arith.mulf %dots, %dots : !scores
  %weights = attn.decay %squares by %gamma causal top_left : !scores, !gamma
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}

// CHECK-LABEL: func @gaussian
// CHECK: attn.attention {{.*}}unnormalized
func.func @gaussian(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  // expected-remark @+1 {{in quadratic time: a power does not change by one factor from key to key}}
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %weights = linalg.map ins(%dots : !scores) outs(%dots : !scores) (%s: f32, %unused: f32) {
    %i = linalg.index 2 : index
    %j = linalg.index 3 : index
    %gap = arith.subi %j, %i : index
    %whole = arith.index_cast %gap : index to i32
    %ahead = arith.sitofp %whole : i32 to f32
    %age = arith.negf %ahead : f32
    %exponent = arith.mulf %age, %ahead : f32
    %d = math.exp %exponent : f32
    %decayed = arith.mulf %s, %d : f32
    %zero = arith.constant 0.0 : f32
    %seen = arith.cmpi sle, %j, %i : index
    %w = arith.select %seen, %decayed, %zero : f32
    linalg.yield %w : f32
  }
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}

// Two projections are no retention.
// CHECK-LABEL: func @feed_forward
// CHECK-NOT: attn.{{attention|retention}}
func.func @feed_forward(%x: !joined, %up: tensor<32x32xf32>,
    %down: tensor<32x32xf32>) -> !joined {
  %hidden = attn.matmul %x, %up transpose_rhs : (!joined, tensor<32x32xf32>) -> !joined
  %active = math.tanh %hidden : !joined
  %out = attn.matmul %active, %down : (!joined, tensor<32x32xf32>) -> !joined
  return %out : !joined
}

}
