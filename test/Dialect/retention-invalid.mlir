// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

func.func @decay_c1(%s: tensor<4xf32>, %g: f32) {
  // expected-error @+1 {{needs queries and keys, not [4]}}
  attn.decay %s by %g causal top_left : tensor<4xf32>, f32
  return
}

// -----

func.func @decay_c2(%s: tensor<2x8x?x?xf32>, %g: tensor<4xf32>) {
  // expected-error @+1 {{cannot broadcast gamma's [4] to the batch of [2, 8, ?, ?]}}
  attn.decay %s by %g causal top_left : tensor<2x8x?x?xf32>, tensor<4xf32>
  return
}

// -----

func.func @decay_c2_type(%s: tensor<8x?x?xbf16>, %g: tensor<8xbf16>) {
  // expected-error @+1 {{operand #1 must be 32-bit float or 64-bit float}}
  attn.decay %s by %g causal top_left : tensor<8x?x?xbf16>, tensor<8xbf16>
  return
}

// -----

func.func @decay_c3_high(%s: tensor<2x?x?xf32>) {
  %g = arith.constant dense<[1.0, 1.25]> : tensor<2xf64>
  // expected-error @+1 {{needs gamma in (0, 1], not 1.25}}
  attn.decay %s by %g causal top_left : tensor<2x?x?xf32>, tensor<2xf64>
  return
}

// -----

func.func @decay_c3_zero(%s: tensor<?x?xf32>) {
  %g = arith.constant 0.0 : f32
  // expected-error @+1 {{needs gamma in (0, 1], not 0}}
  attn.decay %s by %g causal bottom_right : tensor<?x?xf32>, f32
  return
}

// -----

func.func @read_state_c1(%q: tensor<?x64xf32>, %s: tensor<32x8xf32>, %g: f32) {
  // expected-error @+1 {{needs Q of [batch, n, dk] and a state of [batch, dk, dv], not [?, 64] and [32, 8]}}
  attn.read_state %q, %s by %g : (tensor<?x64xf32>, tensor<32x8xf32>, f32) -> tensor<?x8xf32>
  return
}

// -----

func.func @read_state_c2(%q: tensor<?x4xf32>, %s: tensor<4x8xf32>) {
  %g = arith.constant -0.5 : f32
  // expected-error @+1 {{needs gamma in (0, 1], not -0.5}}
  attn.read_state %q, %s by %g : (tensor<?x4xf32>, tensor<4x8xf32>, f32) -> tensor<?x8xf32>
  return
}

// -----

func.func @read_state_c3(%q: tensor<?x4xf32>, %s: tensor<4x8xf32>, %g: f32) {
  // expected-error @+1 {{gives [?, 8], not [?, 4]}}
  attn.read_state %q, %s by %g : (tensor<?x4xf32>, tensor<4x8xf32>, f32) -> tensor<?x4xf32>
  return
}

// -----

func.func @update_state_c1(%k: tensor<5x4xf32>, %v: tensor<6x8xf32>, %g: f32) {
  // expected-error @+1 {{needs K of [batch, n, dk] and V of [batch, n, dv], not [5, 4] and [6, 8]}}
  attn.update_state %k, %v by %g : (tensor<5x4xf32>, tensor<6x8xf32>, f32) -> tensor<4x8xf32>
  return
}

// -----

func.func @update_state_c2(%k: tensor<5x4xf32>, %g: tensor<2xf32>) {
  // expected-error @+1 {{cannot broadcast gamma's [2] to the batch of [5, 4]}}
  attn.update_state %k, %k by %g : (tensor<5x4xf32>, tensor<5x4xf32>, tensor<2xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @update_state_c3(%k: tensor<5x4xf32>, %s: tensor<4x8xf32>, %g: f32) {
  // expected-error @+1 {{needs a state of [4, 4], not [4, 8]}}
  attn.update_state %k, %k by %g from %s : (tensor<5x4xf32>, tensor<5x4xf32>, f32, tensor<4x8xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @group_norm_c1(%x: tensor<?x12xf32>) {
  // expected-error @+1 {{needs one or more distinct axes of [?, 12], counted from 0}}
  attn.group_norm %x axes [1, 2] : tensor<?x12xf32>
  return
}

// -----

func.func @group_norm_c2(%x: tensor<?x12xf32>) {
  // expected-error @+1 {{cannot divide the channels (dimension 1 of [?, 12]) into 5 groups}}
  attn.group_norm %x axes [1] groups 5 : tensor<?x12xf32>
  return
}

// -----

func.func @group_norm_c3(%x: tensor<?x12xf32>, %w: tensor<4xf32>) {
  // expected-error @+1 {{cannot broadcast the weight's [4] to [?, 12]}}
  attn.group_norm %x axes [1] groups 4 weight(%w : tensor<4xf32>) : tensor<?x12xf32>
  return
}

// -----

func.func @group_norm_c4(%x: tensor<?x12xf32>) {
  // expected-error @+1 {{needs a finite epsilon that is not negative}}
  attn.group_norm rms %x axes [1] {epsilon = -1.0} : tensor<?x12xf32>
  return
}

// -----

!m = tensor<4x4xf32>
func.func @attention_c12(%x: !m) {
  attn.attention ins(%x, %x, %x : !m, !m, !m) outs(%x : !m) {unnormalized} epilogue {
  ^bb0(%element: f32, %i: index, %column: index):
    %normed = attn.normalize %element {groups = 1, epsilon = 0.0}
    %sum = arith.addf %normed, %element : f32
    // expected-error @+1 {{needs the element to pass through the one attn.normalize}}
    attn.yield %sum : f32
  } -> !m
  return
}

// -----

!m = tensor<5x4xf32>
func.func @linear_attention_c6(%x: !m, %n: index) {
  // expected-error @+1 {{needs a state of [4, 4], not [5, 4]}}
  attn.linear_attention ins(%x, %x, %x : !m, !m, !m) state(%x : !m) offset %n outs(%x : !m) decay {
  ^bb0(%age: index):
    %one = arith.constant 1.0 : f32
    attn.yield %one : f32
  } -> !m
  return
}

// -----

!m = tensor<5x4xf32>
func.func @linear_attention_c3(%x: !m, %n: index) {
  // expected-error @+1 {{needs a decay region that takes 'index'}}
  attn.linear_attention ins(%x, %x, %x : !m, !m, !m) offset %n outs(%x : !m) decay {
  ^bb0(%age: f32):
    attn.yield %age : f32
  } -> !m
  return
}

// -----

!m = memref<4x4xf32>
func.func @chunks_c3(%x: !m, %n: index, %flag: i1) {
  // expected-error @+1 {{needs just an output for a chunk of 1}}
  attn.chunks ins(%x, %x, %x : !m, !m, !m) from(%x if %flag : !m) to(%x if %flag : !m)
      positions [%n, %n] offset %n at [%n] {chunk = 1 : i32} decay {
  ^bb0(%age: index):
    %one = arith.constant 1.0 : f32
    attn.yield %one : f32
  }
  return
}
