// RUN: attn-opt %s --attn-free-buffers --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not=memref.dealloc

// A view keeps its buffer alive, and a task's scratch is not the host's to free.

// CHECK-LABEL: func.func @last_use
// CHECK:         %[[FIRST:.*]] = memref.alloc
// CHECK:         %[[SECOND:.*]] = memref.alloc
// CHECK:         linalg.copy
// CHECK-NEXT:    memref.dealloc %[[FIRST]]
// CHECK:         scf.forall
// CHECK:         }
// CHECK-NEXT:    memref.dealloc %[[SECOND]]
func.func @last_use() {
  %first = memref.alloc() : memref<4xf32>
  %second = memref.alloc() : memref<4xf32>
  %view = memref.cast %second : memref<4xf32> to memref<?xf32>
  linalg.copy ins(%first : memref<4xf32>) outs(%second : memref<4xf32>)
  scf.forall (%task) in (4) {
    %scratch = memref.alloc() : memref<f32>
    %x = memref.load %view[%task] : memref<?xf32>
    memref.store %x, %scratch[] : memref<f32>
  }
  return
}

// -----

// CHECK-LABEL: func.func @transposed
// CHECK:         linalg.copy
// CHECK-NEXT:    memref.dealloc
func.func @transposed(%out: memref<3x2xf32>) {
  %buffer = memref.alloc() : memref<2x3xf32>
  %view = memref.transpose %buffer (i, j) -> (j, i) : memref<2x3xf32> to memref<3x2xf32, strided<[1, 3]>>
  linalg.copy ins(%view : memref<3x2xf32, strided<[1, 3]>>) outs(%out : memref<3x2xf32>)
  return
}

// -----

func.func @escape(%condition: i1, %other: memref<4xf32>) {
  %chosen = scf.if %condition -> memref<4xf32> {
    // expected-error @below {{a tensor made inside control flow cannot leave it}}
    %buffer = memref.alloc() : memref<4xf32>
    scf.yield %buffer : memref<4xf32>
  } else {
    scf.yield %other : memref<4xf32>
  }
  return
}
