// RUN: attn-opt %s --attn-lower-host | FileCheck %s -DRT=attn_rt
// RUN: attn-opt %s --attn-set-target=target=sm_80 --attn-lower-host | FileCheck %s -DRT=attn_rt_device

// A name in a message stays text, whatever printf would make of it.
// CHECK: llvm.mlir.global private constant @[[TEXT:.*]]("%%s has %ld rows\00")

// CHECK-LABEL: func.func @kernel(
// CHECK-SAME:    %[[CALL:[^:]*]]: !llvm.ptr, %[[OK:[^:]*]]: i1
// CHECK:         scf.if %[[OK]] {
// CHECK-NEXT:    } else {
// CHECK-NEXT:      %[[FORMAT:.*]] = llvm.mlir.addressof @[[TEXT]]
// CHECK:           llvm.call @attn_rt_reject(%[[CALL]], %[[FORMAT]], %{{.*}})
// CHECK:         %[[MEMORY:.*]] = llvm.call @[[RT]]_allocate(%[[CALL]],
// CHECK:         llvm.call @[[RT]]_release(%[[CALL]], %[[MEMORY]])
func.func @kernel(%ok: i1, %rows: index) {
  attn.require %ok, "%s has {} rows"(%rows)
  %buffer = memref.alloc(%rows) : memref<?x4xf32>
  memref.dealloc %buffer : memref<?x4xf32>
  return
}
