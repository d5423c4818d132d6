// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

func.func @linear_c1(%x: tensor<8xf32>, %w: tensor<4x8xf32>) {
  // expected-error @+1 {{the input needs tokens and the weight must be a matrix}}
  attn.linear %x, %w : (tensor<8xf32>, tensor<4x8xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @linear_c2(%x: tensor<?x8xf32>, %w: tensor<8x4xf32>) {
  // expected-error @+1 {{cannot project [?, 8] by [8, 4] as [out, in]: the input widths differ}}
  attn.linear %x, %w : (tensor<?x8xf32>, tensor<8x4xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @linear_c3(%x: tensor<?x8xf32>, %w: tensor<8x4xf32>, %b: tensor<8xf32>) {
  // expected-error @+1 {{the bias is [8], not [4]}}
  attn.linear %x, %w, %b transposed : (tensor<?x8xf32>, tensor<8x4xf32>, tensor<8xf32>) -> tensor<?x4xf32>
  return
}

// -----

func.func @linear_c4(%x: tensor<?x8xf32>, %w: tensor<4x8xf32>) {
  // expected-error @+1 {{gives [?, 4], not [?, 8]}}
  attn.linear %x, %w : (tensor<?x8xf32>, tensor<4x8xf32>) -> tensor<?x8xf32>
  return
}

// -----

func.func @split_heads_c1(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs [..., tokens, width], not [8]}}
  attn.split_heads %x into 2 : tensor<8xf32> -> tensor<2x4xf32>
  return
}

// -----

func.func @split_heads_c2(%x: tensor<?x512xf32>) {
  // expected-error @+1 {{has 7 heads, which do not divide the width 512}}
  attn.split_heads %x into 7 : tensor<?x512xf32> -> tensor<7x?x73xf32>
  return
}

// -----

func.func @split_heads_c2_none(%x: tensor<?x512xf32>) {
  // expected-error @+1 {{needs at least one head, not 0}}
  attn.split_heads %x into 0 : tensor<?x512xf32> -> tensor<0x?x64xf32>
  return
}

// -----

func.func @split_heads_c3(%x: tensor<5x512xf32>) {
  // expected-error @+1 {{gives [8, 5, 64], not [5, 8, 64]}}
  attn.split_heads %x into 8 : tensor<5x512xf32> -> tensor<5x8x64xf32>
  return
}

// -----

func.func @concat_heads_c1(%x: tensor<8x64xf32>) {
  // expected-error @+1 {{needs [..., heads, tokens, d], not [8, 64]}}
  attn.concat_heads %x : tensor<8x64xf32> -> tensor<512xf32>
  return
}

// -----

func.func @concat_heads_c2(%x: tensor<8x?x64xf32>) {
  // expected-error @+1 {{gives [?, 512], not [?, 64]}}
  attn.concat_heads %x : tensor<8x?x64xf32> -> tensor<?x64xf32>
  return
}

// -----

func.func @rope_c1(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs [..., tokens, d], not [8]}}
  attn.rope %x half_split : tensor<8xf32>
  return
}

// -----

func.func @rope_c2_dynamic(%x: tensor<?x?xf32>) {
  // expected-error @+1 {{needs a 'width', since that of the heads is dynamic}}
  attn.rope %x half_split : tensor<?x?xf32>
  return
}

// -----

func.func @rope_c2_odd(%x: tensor<?x7xf32>) {
  // expected-error @+1 {{needs an even width from 2 to 65536, not 7}}
  attn.rope %x half_split : tensor<?x7xf32>
  return
}

// -----

func.func @rope_c2_wide(%x: tensor<?x8xf32>) {
  // expected-error @+1 {{cannot rotate 16 channels of [?, 8]}}
  attn.rope %x half_split {width = 16} : tensor<?x8xf32>
  return
}

// -----

func.func @rope_c3_both(%x: tensor<?x8xf32>, %f: tensor<4xf32>) {
  // expected-error @+1 {{takes a base or frequencies, not both}}
  attn.rope %x half_split frequencies(%f : tensor<4xf32>) {base = 100.0} : tensor<?x8xf32>
  return
}

// -----

func.func @rope_c3_base(%x: tensor<?x8xf32>) {
  // expected-error @+1 {{needs a positive, finite base}}
  attn.rope %x half_split {base = 0.0} : tensor<?x8xf32>
  return
}

// -----

func.func @rope_c3_count(%x: tensor<?x8xf32>, %f: tensor<8xf32>) {
  // expected-error @+1 {{needs a frequency for each of 4 pairs, not [8]}}
  attn.rope %x half_split frequencies(%f : tensor<8xf32>) : tensor<?x8xf32>
  return
}

// -----

func.func @rope_c4(%x: tensor<2x4x5x8xf32>, %p: tensor<4x5xi32>) {
  // expected-error @+1 {{needs a position for each token of [2, 4, 5, 8], not [4, 5]}}
  attn.rope %x half_split at(%p : tensor<4x5xi32>) : tensor<2x4x5x8xf32>
  return
}

// -----

func.func @append_c1(%x: tensor<8x1x64xf32>, %c: tensor<2x?x64xf32>, %p: index) {
  // expected-error @+1 {{cannot write [8, 1, 64] into [2, ?, 64]: only their numbers of rows may differ}}
  attn.append %x to %c at(%p : index) : tensor<8x1x64xf32>, tensor<2x?x64xf32>
  return
}

// -----

func.func @append_c2(%x: tensor<5x64xf32>, %c: tensor<4x64xf32>, %p: index) {
  // expected-error @+1 {{the cache is too short}}
  attn.append %x to %c at(%p : index) : tensor<5x64xf32>, tensor<4x64xf32>
  return
}

// -----

func.func @append_c4_heads(%x: tensor<2x3x1x8xf32>, %c: tensor<9x4x16x8xf32>, %t: tensor<2x5xi32>, %p: index) {
  // expected-error @+1 {{cannot write [2, 3, 1, 8] into pages of [9, 4, 16, 8]: both need four dimensions, and the same heads and d}}
  attn.append %x to %c pages(%t : tensor<2x5xi32>) at(%p : index) : tensor<2x3x1x8xf32>, tensor<9x4x16x8xf32>
  return
}

// -----

func.func @append_c4_table(%x: tensor<2x4x1x8xf32>, %c: tensor<9x4x16x8xf32>, %t: tensor<3x5xi32>, %p: index) {
  // expected-error @+1 {{the table's [3, 5] is not [batch, n]}}
  attn.append %x to %c pages(%t : tensor<3x5xi32>) at(%p : index) : tensor<2x4x1x8xf32>, tensor<9x4x16x8xf32>
  return
}

// -----

func.func @append_c4_positions(%x: tensor<2x4x1x8xf32>, %c: tensor<9x4x16x8xf32>, %t: tensor<2x5xi32>, %p: tensor<2x4xi32>) {
  // expected-error @+1 {{the positions' [2, 4] is not [batch]}}
  attn.append %x to %c pages(%t : tensor<2x5xi32>) at(%p : tensor<2x4xi32>) : tensor<2x4x1x8xf32>, tensor<9x4x16x8xf32>
  return
}

// -----

func.func @append_c3(%x: tensor<2x1x64xf32>, %c: tensor<2x?x64xf32>, %p: tensor<3xi32>) {
  // expected-error @+1 {{the positions' [3] does not match the batch}}
  attn.append %x to %c at(%p : tensor<3xi32>) : tensor<2x1x64xf32>, tensor<2x?x64xf32>
  return
}

// -----

func.func @rotate_c1(%x: tensor<?x20xf32>, %t: tensor<?x2x8xf32>) {
  // expected-error @+1 {{cannot rotate [?, 20] in heads of 8 by [?, 2, 8]}}
  attn.rotate %x half_split by %t {head_width = 8} : tensor<?x20xf32>, tensor<?x2x8xf32>
  return
}

// -----

func.func @product_c1(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{needs an output and an epilogue for each weight}}
  attn.product ins(%x : tensor<4x4xf32>) weights(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>)
      outs(%x : tensor<4x4xf32>) epilogues {} -> tensor<4x4xf32>
  return
}

// -----

func.func @product_c2(%x: tensor<4x4xf32>, %w: tensor<4x4xf16>) {
  // expected-error @+1 {{needs weights of one element type}}
  attn.product ins(%x : tensor<4x4xf32>) weights(%x, %w : tensor<4x4xf32>, tensor<4x4xf16>)
      outs(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>) epilogues {}, {} -> tensor<4x4xf32>, tensor<4x4xf32>
  return
}

// -----

func.func @product_c3(%x: tensor<4x4xf32>, %w: tensor<5x4xf32>) {
  // expected-error @+1 {{cannot multiply [4, 4] by [5, 4] into [4, 4]}}
  attn.product ins(%x : tensor<4x4xf32>) weights(%w : tensor<5x4xf32>)
      outs(%x : tensor<4x4xf32>) epilogues {} -> tensor<4x4xf32>
  return
}

// -----

func.func @product_c4(%x: tensor<4x4xf32>, %t: tensor<4x2x4xf32>) {
  // expected-error @+1 {{needs a pairing, and a head width for each output}}
  attn.product ins(%x : tensor<4x4xf32>) weights(%x : tensor<4x4xf32>)
      rotation(half_split by %t : tensor<4x2x4xf32>) outs(%x : tensor<4x4xf32>) epilogues {} -> tensor<4x4xf32>
  return
}

// -----

func.func @product_c6(%x: tensor<2x4x4xf32>, %w: tensor<4x4xf32>, %cache: tensor<3x2x9x2xf32>, %at: index) {
  // expected-error @+1 {{cannot append the products of [2, 4, 4] to [3, 2, 9, 2]}}
  attn.product ins(%x : tensor<2x4x4xf32>) weights(%w : tensor<4x4xf32>) at(%at : index)
      outs(%cache : tensor<3x2x9x2xf32>) epilogues {} -> tensor<3x2x9x2xf32>
  return
}

// -----

func.func @product_c5(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{region that takes 'f32', 'index', 'index'}}
  attn.product ins(%x : tensor<4x4xf32>) weights(%x : tensor<4x4xf32>)
      outs(%x : tensor<4x4xf32>) epilogues {
  ^bb0(%sum: f32):
    attn.yield %sum : f32
  } -> tensor<4x4xf32>
  return
}

// -----

func.func @product_c8(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{cannot have weights of the codes {bits = 3}}
  attn.product ins(%x : tensor<4x4xf32>) weights(%x : tensor<4x4xf32>) outs(%x : tensor<4x4xf32>)
      {packed, codes = {bits = 3, block = 16, blocks = 1}} epilogues {} -> tensor<4x4xf32>
  return
}
