// RUN: attn-opt %s --attn-outline-tasks | FileCheck %s --implicit-check-not='call @attn_rt'

// Loops wait in the queue across branches, and so does a release. The queue
// runs before the host reads memory, and in each turn of a loop of its own.

// CHECK-LABEL: func.func @host(
// CHECK: call @attn_rt_open_queue
// CHECK: call @attn_rt_queue_loop
// CHECK: scf.if
// CHECK:   call @attn_rt_make_room
// CHECK:   memref.alloc
// CHECK:   call @attn_rt_queue_loop
// CHECK:   call @attn_rt_queue_release
// CHECK: }
// CHECK: call @attn_rt_run_queue
// CHECK: memref.load
// CHECK: scf.for
// CHECK:   call @attn_rt_queue_loop
// CHECK:   call @attn_rt_run_queue
// CHECK: }
// CHECK: return
func.func @host(%counts: memref<?xindex>, %tasks: index, %flag: i1) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.forall (%task) in (%tasks) {
    memref.store %task, %counts[%task] : memref<?xindex>
  }
  scf.if %flag {
    %temporary = memref.alloc(%tasks) : memref<?xindex>
    scf.forall (%task) in (%tasks) {
      memref.store %task, %temporary[%task] : memref<?xindex>
    }
    memref.dealloc %temporary : memref<?xindex>
  }
  %turns = memref.load %counts[%c1] : memref<?xindex>
  scf.for %turn = %c0 to %turns step %c1 {
    scf.forall (%task) in (%tasks) {
      memref.store %turn, %counts[%task] : memref<?xindex>
    }
  }
  return
}
