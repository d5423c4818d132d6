// RUN: attn-opt %s --attn-check-shapes | FileCheck %s --implicit-check-not=attn.require

!x = tensor<?x?x8xf32>
!s = tensor<?x?x?xf32>
!q = tensor<1x1x1x8xf32>
!rows = tensor<4x8xf32>
!cache = tensor<?x1x16x8xf32>

// In a module of our own, the pass also takes upstream's ops.
module attributes {attn.standalone} {

// A message follows each size back to the argument that it comes from.
// CHECK-LABEL: @attention
// CHECK: attn.require {{.*}} "attn.matmul: dimension 0 of 'k' is {}, which does not divide dimension 0 of 'q', which is {}"
// CHECK: attn.require {{.*}} "attn.mask: dimension 1 of argument 3 is {}, but dimension 1 of 'k' is {}"
// CHECK: attn.require {{.*}} "attn.matmul: dimension 1 of 'k' is {}, but dimension 0 of 'v{ }' is {}"
func.func @attention(%q: !x {attn.name = "q"}, %k: !x {attn.name = "k"},
                     %v: tensor<?x8xf32> {attn.name = "v{}"},
                     %keep: tensor<1x?xi1>) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs grouped : (!x, !x) -> !s
  %masked = attn.mask %dots where %keep : !s, tensor<1x?xi1>
  %p = attn.softmax %masked : !s
  %out = attn.matmul %p, %v : (!s, tensor<?x8xf32>) -> !x
  return %out : !x
}

// CHECK-LABEL: @static_sizes_need_no_check
func.func @static_sizes_need_no_check(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = attn.matmul %a, %a : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// CHECK-LABEL: @declared
// CHECK: attn.require {{.*}} "attn.matmul: dimension 0 of the result is declared as 3, but is {}"
func.func @declared(%a: tensor<?x4xf32>, %b: tensor<4x4xf32>) -> tensor<3x4xf32> {
  %0 = attn.matmul %a, %b : (tensor<?x4xf32>, tensor<4x4xf32>) -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}

// CHECK-LABEL: @elementwise
// CHECK: attn.require {{.*}} "arith.addf: dimension 0 of argument 0 is {}, but dimension 0 of argument 1 is {}"
func.func @elementwise(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %0 = arith.addf %a, %b : tensor<?xf32>
  return %0 : tensor<?xf32>
}

// CHECK-LABEL: @gather
// CHECK: attn.require {{.*}} "tensor.extract: dimension 0 of argument 0 is 0, so there is no element to read"
// CHECK: attn.require {{.*}} "arith.divui: the divisor from argument 1 is 0"
// CHECK: attn.require {{.*}} "tensor.extract: index {} from argument 1 is outside dimension 0 of argument 0, which is {}"
func.func @gather(%table: tensor<?xf32>, %block: index) -> tensor<9xf32> {
  %0 = tensor.generate {
  ^bb0(%i: index):
    %row = arith.divui %i, %block : index
    %x = tensor.extract %table[%row] : tensor<?xf32>
    tensor.yield %x : f32
  } : tensor<9xf32>
  return %0 : tensor<9xf32>
}

// CHECK-LABEL: @fused_pages
// CHECK: attn.require {{.*}} "attn.attention: dimension 0 of argument 1 is 0, so there is no element to read"
// CHECK: attn.require {{.*}} "attn.attention: {} tokens are more than a sequence can have"
// CHECK-COUNT-2: attn.require
// CHECK-COUNT-2: attn.require {{.*}} "attn.attention: page {} from argument 2 is outside
func.func @fused_pages(%q: !q, %cache: !cache, %table: tensor<1x?xi32>) -> !q {
  %0 = attn.attention ins(%q, %cache, %cache : !q, !cache, !cache)
      pages(%table : tensor<1x?xi32>) outs(%q : !q) -> !q
  return %0 : !q
}

// The verifier's rule for a state is the one that a call checks.
// CHECK-LABEL: @retention
// CHECK: attn.require {{.*}} "attn.linear_attention: dimension 1 of argument 0 is {}, but dimension 0 of argument 1 is {}"
func.func @retention(%x: !rows, %state: tensor<?x8xf32>, %offset: index) -> !rows {
  %out = attn.linear_attention ins(%x, %x, %x : !rows, !rows, !rows)
      state(%state : tensor<?x8xf32>) offset %offset outs(%x : !rows) decay {
  ^bb0(%age: index):
    %one = arith.constant 1.0 : f32
    attn.yield %one : f32
  } -> !rows
  return %out : !rows
}

}
