// Upstream would fold these to constants, which cannot have a dynamic size.
// RUN: attn-compile %s --emit=tiled -o - | FileCheck %s
// RUN: not attn-opt %s --attn-bufferize 2>&1 | FileCheck %s --check-prefix=ALONE

// ALONE: error: 'arith.muli' op must go through attn-lower-graph first

// CHECK-NOT: arith.constant dense
// CHECK: arith.constant true
!x = tensor<?xi32>
func.func @same(%x: !x) -> (tensor<?xi1>, !x, !x) {
  %once = arith.muli %x, %x : !x
  %again = arith.muli %x, %x : !x
  %equal = arith.cmpi eq, %once, %again : !x
  %bits = arith.xori %x, %x : !x
  %difference = arith.subi %x, %x : !x
  return %equal, %bits, %difference : tensor<?xi1>, !x, !x
}
