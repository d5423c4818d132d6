// Follows upstream-ops.mlir, for CPUs.
func.func @classify(%x: !row) -> (tensor<?xi1>, tensor<?xi1>, !row) {
  %infinite = math.isinf %x : !row
  %normal = math.isnormal %x : !row
  %negated = arith.negf %x : !row
  %floor = math.floor %x : !row
  %clamped = math.clampf %x to [%negated, %floor] : !row
  return %infinite, %normal, %clamped : tensor<?xi1>, tensor<?xi1>, !row
}
