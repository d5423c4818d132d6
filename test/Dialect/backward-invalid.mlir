// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

!x = memref<3x8xf32>
func.func @attention_c5_statistics(%x: !x, %shift: memref<3xf32>, %sum: memref<3xf16>) {
  // expected-error @+1 {{needs f32 outputs for its shift and its sum}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x, %shift, %sum : !x, memref<3xf32>, memref<3xf16>)
  return
}

// -----

!x = memref<3x8xf32>
func.func @backward_c1(%x: !x, %do: memref<3x4xf32>) {
  // expected-error @+1 {{has widths that differ}}
  attn.attention_backward ins(%x, %x, %x, %do : !x, !x, !x, memref<3x4xf32>) dq(%x : !x)
  return
}

// -----

!x = memref<3x8xf32>
func.func @backward_c1_derivative(%x: !x) {
  // expected-error @+1 {{needs a derivative region that takes 'f32', 'f32', 'f32', 'f32', 'index', 'index'}}
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dq(%x : !x) derivative {
  ^bb0(%ds: f32, %i: index, %j: index):
    attn.yield %ds : f32
  }
  return
}

// -----

!x = memref<3x8xf32>
func.func @backward_c2(%x: !x, %do: memref<3x8xf16>) {
  // expected-error @+1 {{needs dO in the element type of Q}}
  attn.attention_backward ins(%x, %x, %x, %do : !x, !x, !x, memref<3x8xf16>) dq(%x : !x)
  return
}

// -----

!x = memref<3x8xf32>
func.func @backward_c3(%x: !x, %row: memref<3xf32>) {
  // expected-error @+1 {{needs 3 statistics of [3], or none}}
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) statistics(%row : memref<3xf32>) dq(%x : !x)
  return
}

// -----

!x = memref<3x8xf32>
func.func @backward_c4(%x: !x, %dk: memref<4x8xf32>) {
  // expected-error @+1 {{needs a gradient of [3, 8], not [4, 8]}}
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dk(%dk : memref<4x8xf32>)
  return
}

// -----

!x = memref<3x8xf32>
func.func @backward_c5(%x: !x) {
  // expected-error @+1 {{needs a score and a derivative for its segments}}
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dq(%x : !x) {segments = array<i64: 4, 4>}
  return
}

// -----

!x = memref<3x8xf32>
func.func @accumulate_c1(%x: !x) {
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) sums(%x : !x) derivative {
  ^bb0(%product: f32, %ds: f32, %p: f32, %dw: f32, %i: index, %j: index):
  // expected-error @+1 {{needs to be in the derivative of an op with sum 1}}
    attn.accumulate %ds into 1[%i, %j : index, index]
    attn.yield %ds : f32
  }
  return
}

// -----

!x = memref<3x8xf32>
func.func @accumulate_c2(%x: !x) {
  attn.attention_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) sums(%x : !x) derivative {
  ^bb0(%product: f32, %ds: f32, %p: f32, %dw: f32, %i: index, %j: index):
  // expected-error @+1 {{needs 2 indices, not 1}}
    attn.accumulate %ds into 0[%j : index]
    attn.yield %ds : f32
  }
  return
}

// -----

!x = memref<3x8xf32>
func.func @partial_backward_c2(%x: !x, %n: index, %all: i1) {
  // expected-error @+1 {{needs 1 coordinates, not 2}}
  attn.partial_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dk(%x : !x) at [%n, %n] count %n steps %n
      {scale = 1.0, schedule = #attn.cpu_schedule<key_loop = lanes, query_tile = 8, key_tile = 8>}
  tiles {
  ^bb0(%step: index):
    attn.yield %n, %n, %all : index, index, i1
  }
  return
}

// -----

!x = memref<3x8xf32>
func.func @partial_backward_c3(%x: !x, %n: index, %all: i1) {
  // expected-error @+1 {{can only add to the gradient of the rows it streams}}
  attn.partial_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dq(%x : !x) at [%n] count %n steps %n
      {scale = 1.0, schedule = #attn.cpu_schedule<key_loop = lanes, query_tile = 8, key_tile = 8>}
  tiles {
  ^bb0(%step: index):
    attn.yield %n, %n, %all : index, index, i1
  }
  return
}

// -----

!x = memref<3x8xf32>
func.func @partial_backward_c4(%x: !x, %n: index) {
  // expected-error @+1 {{needs a tiles region from a step to a begin, an end and an i1}}
  attn.partial_backward ins(%x, %x, %x, %x : !x, !x, !x, !x) dk(%x : !x) at [%n] count %n steps %n
      {scale = 1.0, schedule = #attn.cpu_schedule<key_loop = lanes, query_tile = 8, key_tile = 8>}
  tiles {
  ^bb0(%step: index):
    attn.yield %n, %n : index, index
  }
  return
}
