// RUN: attn-opt %s --attn-fuse-loads --split-input-file | FileCheck %s

#all = affine_map<(i, j) -> (i, j)>

// The floats of a code book do not count as what is stored.
// CHECK-LABEL: @code_book
// CHECK-NOT: linalg.generic
// CHECK: attn.placeholder
// CHECK: attn.product
// CHECK: loads {
// CHECK: attn.read {{.*}} !attn.table<2, i8>
// CHECK: attn.read {{.*}} !attn.table<1, f32>
func.func @code_book(%x: tensor<4x32xf32>, %codes: tensor<64x32xi8>, %book: tensor<16xf32>)
    -> tensor<4x64xf32> {
  %blank = tensor.empty() : tensor<64x32xf32>
  %w = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel"]}
      ins(%codes : tensor<64x32xi8>) outs(%blank : tensor<64x32xf32>) {
  ^bb0(%code: i8, %unused: f32):
    %at = arith.index_castui %code : i8 to index
    %entry = tensor.extract %book[%at] {attn.clamp} : tensor<16xf32>
    linalg.yield %entry : f32
  } -> tensor<64x32xf32>
  %out = tensor.empty() : tensor<4x64xf32>
  %y = attn.product ins(%x : tensor<4x32xf32>) weights(%w : tensor<64x32xf32>)
      outs(%out : tensor<4x64xf32>) {transpose_weights} epilogues {} -> tensor<4x64xf32>
  return %y : tensor<4x64xf32>
}

// -----

// Gathered rows are copied once, and not for each tile of columns.
// CHECK-LABEL: @embedding
// CHECK-NOT: attn.placeholder
// CHECK: attn.product
// CHECK-NOT: loads
func.func @embedding(%table: tensor<99x32xf32>, %ids: tensor<4xindex>, %w: tensor<32x64xf32>)
    -> tensor<4x64xf32> {
  %x = tensor.generate {
  ^bb0(%i: index, %j: index):
    %id = tensor.extract %ids[%i] : tensor<4xindex>
    %element = tensor.extract %table[%id, %j] {attn.clamp} : tensor<99x32xf32>
    tensor.yield %element : f32
  } : tensor<4x32xf32>
  %out = tensor.empty() : tensor<4x64xf32>
  %y = attn.product ins(%x : tensor<4x32xf32>) weights(%w : tensor<32x64xf32>)
      outs(%out : tensor<4x64xf32>) epilogues {} -> tensor<4x64xf32>
  return %y : tensor<4x64xf32>
}
