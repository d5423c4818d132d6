// In someone else's module each pass leaves the other ops as they are, even
// those that it would fold, drop, check or lower in a kernel of ours.

// DEFINE: %{opt} = attn-opt %s --allow-unregistered-dialect
// RUN: %{opt} --attn-check-shapes | FileCheck %s
// RUN: %{opt} --attn-fuse | FileCheck %s --implicit-check-not=attn.matmul
// RUN: %{opt} --attn-lower-graph | FileCheck %s --implicit-check-not=' attn.'
// RUN: %{opt} --attn-fuse --attn-tile | FileCheck %s --implicit-check-not=attn.attention
// RUN: %{opt} --attn-to-upstream | FileCheck %s --implicit-check-not=' attn.' \
// RUN:   --implicit-check-not='#attn' --implicit-check-not='!attn'

!heads = tensor<?x8xf32>
!scores = tensor<?x?xf32>

// CHECK: module attributes {{.*}}theirs.version = 3
module attributes {theirs.version = 3} {
  // CHECK:      func.func private @theirs(%arg0: tensor<?xf32>, %arg1: index, %arg2: vector<4xf32>)
  // CHECK-NEXT:   arith.addf %arg0, %arg0 : tensor<?xf32>
  // CHECK-NEXT:   arith.divsi %arg1, %arg1
  // CHECK-NEXT:   tensor.extract %arg0[%1]
  // CHECK-NEXT:   math.tanh %arg2
  // CHECK-NEXT:   math.tanh %arg2
  // CHECK-NEXT:   return
  func.func private @theirs(%x: tensor<?xf32>, %i: index, %v: vector<4xf32>)
      -> (tensor<?xf32>, f32, vector<4xf32>) {
    %sum = arith.addf %x, %x : tensor<?xf32>
    %one = arith.divsi %i, %i : index
    %element = tensor.extract %x[%one] : tensor<?xf32>
    %dead = math.tanh %v : vector<4xf32>
    %live = math.tanh %v : vector<4xf32>
    return %sum, %element, %live : tensor<?xf32>, f32, vector<4xf32>
  }

  // CHECK: func.func @mixed(%arg0: tensor<?x8xf32>) -> tensor<?x8xf32>
  // CHECK:   %[[SEVEN:.*]] = arith.constant 7 : i16
  // CHECK:   arith.addi %[[SEVEN]], %[[SEVEN]]
  // CHECK:   %[[LOADED:.*]] = "theirs.load"(%arg0)
  // CHECK:   math.absf %[[LOADED]] : tensor<?x8xf32>
  // CHECK:   %[[NEGATED:.*]] = arith.negf %{{.*}} : tensor<?x8xf32>
  // CHECK:   "theirs.store"(%[[NEGATED]])
  func.func @mixed(%x: !heads) -> !heads {
    %seven = arith.constant 7 : i16
    %dead = arith.addi %seven, %seven : i16
    %loaded = "theirs.load"(%x) : (!heads) -> !heads
    %q = math.absf %loaded : !heads
    %dots = attn.matmul %q, %x transpose_rhs : (!heads, !heads) -> !scores
    %masked = attn.mask %dots causal top_left : !scores
    %weights = attn.softmax %masked : !scores
    %out = attn.matmul %weights, %x : (!scores, !heads) -> !heads
    %negated = arith.negf %out : !heads
    %stored = "theirs.store"(%negated) : (!heads) -> !heads
    return %stored : !heads
  }
}
