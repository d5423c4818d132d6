// RUN: attn-opt %s --attn-outline-tasks --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not=scf.forall --implicit-check-not=memref.alloc

// Each scratch buffer is a pointer of its own, rounded up to a cache line:
// 12 bytes take 64, and 100 take 128.

// CHECK-LABEL: func.func private @kernel.task0(
// CHECK-SAME:    %[[TASK:[^:]*]]: index, %[[OUT:[^:]*]]: memref<?xf32>,
// CHECK-SAME:    %{{[^:]*}}: !llvm.ptr {llvm.align = 64 : i64, llvm.noalias},
// CHECK-SAME:    %{{[^:]*}}: !llvm.ptr {llvm.align = 64 : i64, llvm.noalias})
// CHECK:         %[[C2:.*]] = arith.constant 2 : index
// CHECK:         memref.load %{{.*}}[%[[C2]]]
// CHECK:         memref.store %{{.*}}, %[[OUT]][%[[TASK]]]
// CHECK-LABEL: llvm.func internal @kernel.task0.thunk
// CHECK:         func.call @kernel.task0
// CHECK-LABEL: func.func @kernel(
// CHECK-SAME:    %[[CALL:[^:]*]]: !llvm.ptr
// CHECK:         %[[THUNK:.*]] = llvm.mlir.addressof @kernel.task0.thunk
// CHECK:         llvm.call @attn_rt_queue_loop(%[[CALL]], %[[QUEUE:[^,]*]], %{{.*}}, %[[THUNK]], %{{.*}}, %c192_i64
// CHECK-NEXT:    llvm.call @attn_rt_run_queue(%[[CALL]], %[[QUEUE]])
func.func @kernel(%out: memref<?xf32>, %tasks: index) {
  %c2 = arith.constant 2 : index
  scf.forall (%task) in (%tasks) {
    %small = memref.alloc() : memref<3xf32>
    %large = memref.alloc() : memref<5x5xf32>
    %x = memref.load %small[%c2] : memref<3xf32>
    memref.store %x, %out[%task] : memref<?xf32>
  }
  return
}

// -----

func.func @growing_scratch(%tasks: index) {
  scf.forall (%task) in (%tasks) {
    // expected-error @below {{the size of scratch memory depends on the task}}
    %scratch = memref.alloc(%task) : memref<?xf32>
  }
  return
}

// -----

func.func @grid() {
  // expected-error @below {{expected one dimension}}
  scf.forall (%i, %j) in (2, 3) {
  }
  return
}
