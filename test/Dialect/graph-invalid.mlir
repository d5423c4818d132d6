// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

func.func @matmul_c1(%a: tensor<4xf32>, %b: tensor<4x5xf32>) {
  // expected-error @+1 {{cannot multiply [4] by [4, 5]: both must be matrices}}
  attn.matmul %a, %b : (tensor<4xf32>, tensor<4x5xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @matmul_c2(%a: tensor<?x64xf32>, %b: tensor<7x32xf32>) {
  // expected-error @+1 {{cannot multiply [?, 64] by [7, 32] transposed: the contracted sizes differ}}
  attn.matmul %a, %b transpose_rhs : (tensor<?x64xf32>, tensor<7x32xf32>) -> tensor<?x7xf32>
  return
}

// -----

func.func @matmul_c3_rank(%a: tensor<2x3x4xf32>, %b: tensor<4x5xf32>) {
  // expected-error @+1 {{'grouped' needs heads in both}}
  attn.matmul %a, %b grouped : (tensor<2x3x4xf32>, tensor<4x5xf32>) -> tensor<2x3x5xf32>
  return
}

// -----

func.func @matmul_c3_heads(%a: tensor<8x3x4xf32>, %b: tensor<3x4x5xf32>) {
  // expected-error @+1 {{the right side's heads must divide the left side's}}
  attn.matmul %a, %b grouped : (tensor<8x3x4xf32>, tensor<3x4x5xf32>) -> tensor<8x3x5xf32>
  return
}

// -----

func.func @matmul_c4(%a: tensor<8x3x4xf32>, %b: tensor<2x4x5xf32>) {
  // expected-error @+1 {{the batch sizes differ}}
  attn.matmul %a, %b : (tensor<8x3x4xf32>, tensor<2x4x5xf32>) -> tensor<8x3x5xf32>
  return
}

// -----

func.func @matmul_c5(%a: tensor<1x3x4xf32>, %b: tensor<2x4x5xf32>) {
  // expected-error @+1 {{gives [2, 3, 5], not [1, 3, 5]}}
  attn.matmul %a, %b : (tensor<1x3x4xf32>, tensor<2x4x5xf32>) -> tensor<1x3x5xf32>
  return
}

// -----

func.func @scale_c1(%s: tensor<2x3xf32>) {
  // expected-error @+1 {{needs either a constant or a factor}}
  "attn.scale"(%s) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @scale_c2(%s: tensor<2x3xf32>, %f: f16) {
  // expected-error @+1 {{factor has the input's element type}}
  "attn.scale"(%s, %f) : (tensor<2x3xf32>, f16) -> tensor<2x3xf32>
  return
}

// -----

func.func @mask_c1(%s: tensor<2x3xf32>) {
  // expected-error @+1 {{needs either an alignment or an operand}}
  "attn.mask"(%s) : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @mask_c1_syntax(%s: tensor<2x3xf32>) {
  // expected-error @+1 {{expected 'top_left', 'bottom_right' or 'offset'}}
  attn.mask %s causal : tensor<2x3xf32>
  return
}

// -----

func.func @mask_c2(%s: tensor<3xf32>) {
  // expected-error @+1 {{needs queries and keys to be causal, not [3]}}
  attn.mask %s causal top_left : tensor<3xf32>
  return
}

// -----

func.func @mask_c3(%s: tensor<2x3xf32>, %m: tensor<3x1xi1>) {
  // expected-error @+1 {{cannot broadcast [3, 1] to the scores' [2, 3]}}
  attn.mask %s where %m : tensor<2x3xf32>, tensor<3x1xi1>
  return
}

// -----

func.func @mask_c3_rank(%s: tensor<2x3xf32>, %m: tensor<1x2x3xf32>) {
  // expected-error @+1 {{cannot broadcast [1, 2, 3] to the scores' [2, 3]}}
  attn.mask %s add %m : tensor<2x3xf32>, tensor<1x2x3xf32>
  return
}

// -----

func.func @mask_c4(%s: tensor<2x3xf32>) {
  // expected-error @+1 {{'where' takes i1 and 'add' takes floats}}
  attn.mask %s where %s : tensor<2x3xf32>, tensor<2x3xf32>
  return
}

// -----

func.func @softmax_c1(%s: tensor<f32>) {
  // expected-error @+1 {{needs a dimension to normalise}}
  attn.softmax %s : tensor<f32>
  return
}

// -----

func.func @softmax_c2(%s: tensor<4x2x3xf32>, %z: tensor<2xf32>) {
  // expected-error @+1 {{cannot broadcast the sink's [2] to the batch of [4, 2, 3]}}
  attn.softmax %s sink %z : tensor<4x2x3xf32>, tensor<2xf32>
  return
}

// -----

func.func @logsumexp_c1(%s: tensor<f32>) {
  // expected-error @+1 {{needs a dimension to sum}}
  attn.logsumexp %s : tensor<f32> -> tensor<f32>
  return
}

// -----

func.func @logsumexp_c2(%s: tensor<2x3xf32>) {
  // expected-error @+1 {{gives [2], not [3]}}
  attn.logsumexp %s : tensor<2x3xf32> -> tensor<3xf32>
  return
}

// -----

func.func @merge_c1(%o: tensor<2x3xf32>, %l: tensor<3xf32>) {
  // expected-error @+1 {{needs a log-sum-exp for each row of [2, 3], not [3]}}
  attn.merge %o, %l, %o, %l : tensor<2x3xf32>, tensor<3xf32>
  return
}

// -----

func.func @paged_c1(%c: tensor<2x3xf32>, %t: tensor<3x4xi32>) {
  // expected-error @+1 {{not [2, 3] and [3, 4]}}
  attn.paged %c, %t : (tensor<2x3xf32>, tensor<3x4xi32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @paged_c2(%c: tensor<9x2x16x8xf32>, %t: tensor<3x4xi32>) {
  // expected-error @+1 {{cannot change the cache's element type}}
  attn.paged %c, %t : (tensor<9x2x16x8xf32>, tensor<3x4xi32>) -> tensor<3x2x64x8xf16>
  return
}

// -----

func.func @paged_c3(%c: tensor<9x2x16x8xf32>, %t: tensor<3x4xi32>) {
  // expected-error @+1 {{gives [3, 2, 64, 8], not [3, 2, 16, 8]}}
  attn.paged %c, %t : (tensor<9x2x16x8xf32>, tensor<3x4xi32>) -> tensor<3x2x16x8xf32>
  return
}

// -----

func.func @dropout_c1(%x: tensor<4xf32>, %seed: i64) {
  // expected-error @+1 {{needs either a constant or a rate}}
  "attn.dropout"(%x, %seed) : (tensor<4xf32>, i64) -> tensor<4xf32>
  return
}

// -----

func.func @dropout_c2(%x: tensor<4xf32>, %seed: i64) {
  // expected-error @+1 {{needs a rate from 0 to 1, not 1.5}}
  attn.dropout %x rate 1.5 seed %seed : tensor<4xf32>
  return
}
