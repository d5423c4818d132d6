// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

func.func @dequantize_c1_name(%n: tensor<4x8xi8>) {
  // expected-error @+1 {{has no format 'int3'; the formats are int8, uint8, int4}}
  attn.dequantize int3 %n : (tensor<4x8xi8>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dequantize_c1_type(%n: tensor<4x8xf8E5M2>) {
  // expected-error @+1 {{cannot hold f8E4M3FN in 'f8E5M2'}}
  attn.dequantize f8E4M3FN %n : (tensor<4x8xf8E5M2>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dequantize_c2_rank(%n: tensor<i8>) {
  // expected-error @+1 {{needs at least one dimension}}
  attn.dequantize int8 %n : (tensor<i8>) -> tensor<f32>
  return
}

// -----

func.func @dequantize_c2_units(%n: tensor<4x32xi8>) {
  // expected-error @+1 {{needs a static last dimension that is a multiple of 34, not [4, 32]}}
  attn.dequantize q8_0 %n : (tensor<4x32xi8>) -> tensor<4x32xf32>
  return
}

// -----

func.func @dequantize_c2_result(%n: tensor<4x8xi8>) {
  // expected-error @+1 {{gives [4, 16], not [4, 8]}}
  attn.dequantize int4 %n : (tensor<4x8xi8>) -> tensor<4x8xf32>
  return
}

// -----

func.func @dequantize_c3_scale(%n: tensor<18xi8>, %s: f32) {
  // expected-error @+1 {{takes no scale, zero point or block: those of q4_0 are fixed}}
  attn.dequantize q4_0 %n scale %s : (tensor<18xi8>, f32) -> tensor<32xf32>
  return
}

// -----

func.func @dequantize_c3_zero(%n: tensor<8xi8>, %z: tensor<i8>) {
  // expected-error @+1 {{takes no zero point for f8E5M2}}
  attn.dequantize f8E5M2 %n zero %z : (tensor<8xi8>, tensor<i8>) -> tensor<8xf32>
  return
}

// -----

func.func @dequantize_c4(%n: tensor<8xi8>, %s: f32) {
  // expected-error @+1 {{cannot cut [8] into blocks of [1, 8]}}
  attn.dequantize int8 %n scale %s block [1, 8] : (tensor<8xi8>, f32) -> tensor<8xf32>
  return
}

// -----

func.func @dequantize_c5_scale(%n: tensor<?x8xi8>, %s: tensor<?x3xf16>) {
  // expected-error @+1 {{needs a scale for each block of [?, 8], not [?, 3]}}
  attn.dequantize int8 %n scale %s : (tensor<?x8xi8>, tensor<?x3xf16>) -> tensor<?x8xf32>
  return
}

// -----

func.func @dequantize_c5_zero(%n: tensor<8xi8>, %z: tensor<2xi8>) {
  // expected-error @+1 {{needs a zero point for each block of [16], not [2]}}
  attn.dequantize uint4 %n zero %z block [4] : (tensor<8xi8>, tensor<2xi8>) -> tensor<16xf32>
  return
}

// -----

func.func @quantize_c1(%x: tensor<8xf32>) {
  // expected-error @+1 {{cannot hold int8 in 'f8E5M2'}}
  attn.quantize int8 %x : (tensor<8xf32>) -> tensor<8xf8E5M2>
  return
}

// -----

func.func @quantize_c2(%x: tensor<?xf32>) {
  // expected-error @+1 {{needs a static last dimension that is a multiple of 2, not [?]}}
  attn.quantize int4 %x : (tensor<?xf32>) -> tensor<?xi8>
  return
}

// -----

func.func @quantize_c5(%x: tensor<8xf32>) {
  // expected-error @+1 {{cannot cut [8] into blocks of [3]}}
  attn.quantize int8 %x symmetric block [3] : (tensor<8xf32>) -> (tensor<8xi8>, tensor<2xf32>)
  return
}

// -----

func.func @quantize_c6(%x: tensor<8xf32>) {
  // expected-error @+1 {{finds scales in one way, with a 'block'}}
  attn.quantize int8 %x symmetric : (tensor<8xf32>) -> (tensor<8xi8>, tensor<1xf32>)
  return
}

// -----

func.func @quantize_c7_count(%x: tensor<8xf32>) {
  // expected-error @+1 {{gives 3 results, not 2}}
  attn.quantize int8 %x asymmetric block [8] : (tensor<8xf32>) -> (tensor<8xi8>, tensor<1xf32>)
  return
}

// -----

func.func @quantize_c7_type(%x: tensor<8xf32>) {
  // expected-error @+1 {{finds scales that are floats}}
  attn.quantize int8 %x symmetric block [8] : (tensor<8xf32>) -> (tensor<8xi8>, tensor<1xi8>)
  return
}

// -----

func.func @quantize_c8_unsigned(%x: tensor<8xf32>) {
  // expected-error @+1 {{needs 'asymmetric' for uint8}}
  attn.quantize uint8 %x symmetric block [8] : (tensor<8xf32>) -> (tensor<8xi8>, tensor<1xf32>)
  return
}

// -----

func.func @quantize_c8_float(%x: tensor<8xf32>) {
  // expected-error @+1 {{finds no zero point for f8E5M2}}
  attn.quantize f8E5M2 %x asymmetric block [8]
      : (tensor<8xf32>) -> (tensor<8xi8>, tensor<1xf32>, tensor<1xf32>)
  return
}
