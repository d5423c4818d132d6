// RUN: attn-opt %s --attn-convert-foreign | FileCheck %s --implicit-check-not='= tosa.' --implicit-check-not=cf.assert

!x = tensor<?xf32>

// TOSA broadcasts a dynamic size of 1. Here that is an error.

// CHECK-LABEL: @tosa(
// CHECK-NOT: scf.if
// CHECK: attn.require {{.*}} only a static 1 broadcasts
// CHECK-NOT: scf.if
// CHECK: linalg.generic {{.*}} ins(%arg0, %arg1 :
// CHECK: arith.addf
func.func @tosa(%x: !x, %y: !x) -> !x {
  %0 = tosa.add %x, %y : (!x, !x) -> !x
  return %0 : !x
}

// CHECK-LABEL: @assertion(
// CHECK-NEXT: attn.require %arg0{{.*}} "not { } at all"
func.func @assertion(%holds: i1) {
  cf.assert %holds, "not {} at all"
  return
}

// CHECK-LABEL: @reshape(
// CHECK: %[[FLAT:.*]] = tensor.collapse_shape %arg0
// CHECK: tensor.expand_shape %[[FLAT]] {{.*}} output_shape [%arg1, 2]
func.func @reshape(%x: tensor<?x4xf32>, %rows: index) -> tensor<?x2xf32> {
  %c2 = arith.constant 2 : index
  %shape = tensor.from_elements %rows, %c2 : tensor<2xindex>
  %0 = tensor.reshape %x(%shape) : (tensor<?x4xf32>, tensor<2xindex>) -> tensor<?x2xf32>
  return %0 : tensor<?x2xf32>
}

// Upstream would fold this to a constant of a dynamic size.

// CHECK-LABEL: @comparison(
// CHECK: linalg.generic
// CHECK: arith.cmpi eq, {{.*}} : i32
func.func @comparison(%x: tensor<?xi32>, %y: tensor<?xi32>) -> tensor<?xi1> {
  %0 = arith.cmpi eq, %x, %y : tensor<?xi32>
  return %0 : tensor<?xi1>
}
