// RUN: attn-opt %s --split-input-file --verify-diagnostics

!x = tensor<5x4xf32>
!s = tensor<4x4xf32>
func.func @recurrence_c1(%x: !x, %s: !s) {
  // expected-error @+1 {{needs Q and K of [batch, n, dk] and V of [batch, n, dv]: Q is [5, 4], K [5, 4] and V [4, 4]}}
  attn.recurrence %x, %x, %s : (!x, !x, !s) -> (!s, !s)
  return
}

// -----

!two = tensor<2x4x4xf32>
!six = tensor<6x4x4xf32>
func.func @recurrence_c2(%two: !two, %six: !six) {
  attn.recurrence %two, %two, %six : (!two, !two, !six) -> (!six, !six)
  attn.recurrence %six, %two, %two grouped : (!six, !two, !two) -> (!six, !two)
  // expected-error @+1 {{needs batch sizes of Q and K that divide V's}}
  attn.recurrence %six, %two, %two : (!six, !two, !two) -> (!six, !two)
  return
}

// -----

!x = tensor<4x4xf32>
!gate = tensor<4x2xf32>
func.func @recurrence_c3(%x: !x, %gate: !gate) {
  // expected-error @+1 {{cannot broadcast the gate's [4, 2] to [4, 4]}}
  attn.recurrence %x, %x, %x gate %gate : (!x, !x, !x, !gate) -> (!x, !x)
  return
}

// -----

!x = tensor<4x4xf32>
func.func @recurrence_c4(%x: !x) {
  // expected-error @+1 {{cannot broadcast beta's [4, 4] to [4]}}
  attn.recurrence delta %x, %x, %x beta %x : (!x, !x, !x, !x) -> (!x, !x)
  return
}

// -----

!x = tensor<1x5x4xf32>
!s = tensor<3x4x4xf32>
func.func @recurrence_c5(%x: !x, %s: !s, %at: tensor<3xi32>) {
  // expected-error @+1 {{needs a state of [2, 4, 4], not [3, 4, 4]}}
  attn.recurrence %x, %x, %x from %s sequences %at : (!x, !x, !x, !s, tensor<3xi32>) -> (!x, !s)
  return
}

// -----

!x = tensor<2x4x4xf32>
func.func @recurrence_c6(%x: !x, %at: tensor<3xi32>) {
  // expected-error @+1 {{needs a first dimension of 1 to pack sequences into}}
  attn.recurrence %x, %x, %x sequences %at : (!x, !x, !x, tensor<3xi32>) -> (!x, !x)
  return
}

// -----

!x = tensor<4x4xf32>
func.func @recurrence_c7(%x: !x) {
  // expected-error @+1 {{needs a scale that is finite in f32}}
  attn.recurrence %x, %x, %x {scale = 1.0e40} : (!x, !x, !x) -> (!x, !x)
  return
}

// -----

!x = tensor<8x5xf32>
!w = tensor<8x4xf32>
func.func @causal_conv_c1(%x: !x, %w: !w) {
  // expected-error @+1 {{needs a weight of [channels, taps] for [8, 5], not [8, 4]}}
  attn.causal_conv channels_last %x, %w : (!x, !w) -> (!x, !w)
  return
}

// -----

!x = tensor<8x?xf32>
func.func @causal_conv_c2(%x: !x) {
  // expected-error @+1 {{needs a static number of taps from 1 to 256}}
  attn.causal_conv %x, %x : (!x, !x) -> (!x, !x)
  return
}

// -----

!x = tensor<8x4xf32>
func.func @causal_conv_c3(%x: !x) {
  // expected-error @+1 {{needs a bias of [8], not [8, 4]}}
  attn.causal_conv %x, %x, %x : (!x, !x, !x) -> (!x, !x)
  return
}

// -----

!x = tensor<8x4xf32>
func.func @causal_conv_c4(%x: !x) {
  // expected-error @+1 {{needs a state of [8, 6], not [8, 4]}}
  attn.causal_conv %x, %x from %x {dilation = 2} : (!x, !x, !x) -> (!x, !x)
  return
}

// -----

!x = tensor<8x4xf32>
func.func @causal_conv_c5(%x: !x, %at: tensor<3xi32>) {
  // expected-error @+1 {{needs a first dimension of 1 to pack sequences into}}
  attn.causal_conv %x, %x sequences %at : (!x, !x, tensor<3xi32>) -> (!x, !x)
  return
}

// -----

!x = tensor<4x4xf32>
func.func @linear_attention_c2(%x: !x) {
  // expected-error @+1 {{needs an output}}
  attn.linear_attention ins(%x, %x, %x : !x, !x, !x) final(%x : !x) -> !x
  return
}

// -----

!x = tensor<4x4xf32>
func.func @linear_attention_c4(%x: !x) {
  // expected-error @+1 {{has parts that do not go together}}
  attn.linear_attention ins(%x, %x, %x : !x, !x, !x) residuals(%x : !x) -> !x
  return
}

// -----

!x = tensor<4x4xf32>
func.func @linear_attention_c5(%x: !x) {
  // expected-error @+1 {{needs a gate and a column of beta that broadcast to [4, 4]}}
  attn.linear_attention ins(%x, %x, %x : !x, !x, !x) beta(%x : !x) outs(%x : !x) -> !x
  return
}

// -----

!x = tensor<4x4xf32>
func.func @linear_attention_c7(%x: !x) {
  // expected-error @+1 {{needs heads to group}}
  attn.linear_attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {grouped} -> !x
  return
}
