// RUN: attn-opt %s --attn-wrap-abi | FileCheck %s

// The body runs only once the inputs, and then the outputs, have passed.

// CHECK-LABEL: llvm.func @copy(
// CHECK-SAME:    !llvm.ptr {llvm.sret = !llvm.array<64 x i32>},
// CHECK-SAME:    %{{[^:]*}}: !llvm.ptr, %[[IN:[^:]*]]: !llvm.ptr, %[[OUT:[^:]*]]: !llvm.ptr)
// CHECK:         llvm.call @attn_rt_begin(%[[CALL:[^,]*]],
// CHECK:         llvm.call @attn_rt_check_type(%[[CALL]], %[[IN]],
// CHECK:         llvm.call @attn_rt_check_readable(%[[CALL]], %[[IN]],
// CHECK:         scf.if
// CHECK:           func.call @copy.shapes(%[[CALL]],
// CHECK:           llvm.call @attn_rt_check_type(%[[CALL]], %[[OUT]],
// CHECK:           llvm.call @attn_rt_check_writable(%[[CALL]], %[[OUT]],
// CHECK:           scf.if
// CHECK:             func.call @copy.body(%[[CALL]],

// CHECK-LABEL: llvm.func @copy_shapes(
// CHECK-NOT:     attn_rt_check_readable
// CHECK:         func.call @copy.shapes
// CHECK:         llvm.call @attn_rt_describe

// CHECK-LABEL: func.func private @copy.body
!m = memref<?x3xf32, strided<[?, ?]>>
func.func private @copy.shapes(%x: !m) -> index {
  %c0 = arith.constant 0 : index
  %rows = memref.dim %x, %c0 : !m
  return %rows : index
}
func.func @copy(%x: !m {attn.name = "x"}, %y: !m {attn.name = "y", bufferize.result})
    attributes {attn.shapes = @copy.shapes} {
  return
}
