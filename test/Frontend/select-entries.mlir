// RUN: attn-opt %s --attn-select-entries | FileCheck %s --implicit-check-not=func.func --implicit-check-not=call
// RUN: attn-opt %s --attn-select-entries=entry=twice | FileCheck %s --check-prefix=ONE --implicit-check-not=func.func

func.func private @square(%x: tensor<?xf32>) -> tensor<?xf32> {
  %square = arith.mulf %x, %x : tensor<?xf32>
  return %square : tensor<?xf32>
}

// CHECK: func.func @once(%[[X:.*]]: tensor<?xf32>)
// CHECK:   %[[SQUARE:.*]] = arith.mulf %[[X]], %[[X]]
// CHECK:   return %[[SQUARE]]
func.func @once(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = call @square(%x) : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK: func.func @twice
// ONE: func.func @twice
// ONE:   %[[SQUARE:.*]] = arith.mulf
// ONE:   arith.mulf %[[SQUARE]], %[[SQUARE]]
func.func @twice(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = call @once(%x) : (tensor<?xf32>) -> tensor<?xf32>
  %z = call @square(%y) : (tensor<?xf32>) -> tensor<?xf32>
  return %z : tensor<?xf32>
}
