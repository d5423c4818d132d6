// RUN: attn-opt %s --attn-fuse-epilogues | FileCheck %s

!x = tensor<2x16x8xf32>
!tokens = tensor<16x2x8xf32>
!wide = tensor<16x16xf32>

module attributes {attn.standalone} {

// Views become the layout. The norm's groups are the heads.
// CHECK-LABEL: @norm_and_gate
// CHECK: %[[ROWS:.*]] = attn.attention {{.*}} epilogue_captures(%arg3 {{.*}}output_layout = array<i64: 1, 0, 2>} epilogue {
// CHECK: attn.normalize rms {{.*}}groups = 1
// CHECK: attn.read
// CHECK: arith.mulf
// CHECK: %[[OUT:.*]] = tensor.collapse_shape %[[ROWS]]
// CHECK-NEXT: return %[[OUT]]
func.func @norm_and_gate(%q: !x, %k: !x, %v: !x, %gate: !wide) -> !wide {
  %empty = tensor.empty() : !x
  %rows = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) -> !x
  %room = tensor.empty() : !tokens
  %turned = linalg.transpose ins(%rows : !x) outs(%room : !tokens) permutation = [1, 0, 2]
  %joined = tensor.collapse_shape %turned [[0], [1, 2]] : !tokens into !wide
  %normed = attn.group_norm rms %joined axes [1] groups 2 : !wide
  %out = arith.mulf %normed, %gate : !wide
  return %out : !wide
}

// CHECK-LABEL: @read_twice
// CHECK: epilogue {
// CHECK-NEXT: ^bb0(%[[X:[^:]*]]: f32
// CHECK-NEXT: %[[T:.*]] = math.tanh %[[X]]
// CHECK-NEXT: arith.mulf %[[X]], %[[T]]
// CHECK: } -> tensor<2x16x8xf16>
func.func @read_twice(%q: !x, %k: !x, %v: !x) -> tensor<2x16x8xf16> {
  %empty = tensor.empty() : !x
  %rows = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) -> !x
  %bent = math.tanh %rows : !x
  %gated = arith.mulf %rows, %bent : !x
  %out = arith.truncf %gated : !x to tensor<2x16x8xf16>
  return %out : tensor<2x16x8xf16>
}

// What reaches the result past a norm keeps the norm outside.
// CHECK-LABEL: @past_the_norm
// CHECK-NOT: epilogue
// CHECK: attn.group_norm
func.func @past_the_norm(%q: !x, %k: !x, %v: !x) -> !x {
  %empty = tensor.empty() : !x
  %rows = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) -> !x
  %normed = attn.group_norm %rows axes [2] : !x
  %out = arith.addf %normed, %rows : !x
  return %out : !x
}

// A kernel cannot read its own second result.
// CHECK-LABEL: @own_statistic
// CHECK-NOT: epilogue
// CHECK: arith.mulf
func.func @own_statistic(%q: !x, %k: !x, %v: !x, %room: tensor<2x16xf32>) -> !x {
  %empty = tensor.empty() : !x
  %rows, %lse = attn.attention ins(%q, %k, %v : !x, !x, !x)
      outs(%empty, %room : !x, tensor<2x16xf32>) -> !x, tensor<2x16xf32>
  %spread = linalg.broadcast ins(%lse : tensor<2x16xf32>) outs(%empty : !x) dimensions = [2]
  %out = arith.mulf %rows, %spread : !x
  return %out : !x
}

}
