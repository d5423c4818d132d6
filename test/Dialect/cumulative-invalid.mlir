// RUN: attn-opt %s --split-input-file --verify-diagnostics

// C1
func.func @axis(%x: tensor<4x8xf32>) {
  // expected-error @+1 {{has no dimension 2 among 2}}
  %0 = attn.cumsum %x along 2 : tensor<4x8xf32>
  return
}

// -----

// C1
func.func @negative(%x: tensor<4xi32>) {
  // expected-error @+1 {{has no dimension -1 among 1}}
  %0 = attn.cumprod %x along -1 : tensor<4xi32>
  return
}
