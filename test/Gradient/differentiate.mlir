// RUN: attn-opt %s --attn-differentiate --split-input-file | FileCheck %s

// The reverse of a score region is the backward op's derivative. The output is
// saved as the result that it is, and the backward pass has no forward op.
// CHECK-LABEL: func @biased_forward
// CHECK-SAME: -> (tensor<?x8xf32> {attn.saved}, tensor<?xf32> {attn.name = "saved0", attn.saved}, tensor<?xf32> {attn.name = "saved1", attn.saved})
// CHECK-LABEL: func @biased_backward
// CHECK-NOT: attn.attention ins
// CHECK: attn.require {{.*}} "dimension 0 of 'd_out0' is {}, but must be {}"
// CHECK-NOT: attn.attention ins
// CHECK: attn.attention_backward {{.*}} dq({{.*}} sums(
// CHECK-NOT: dk(
// CHECK: derivative {
// CHECK-NEXT: ^bb0(%[[X:.*]]: f32, %[[DS:.*]]: f32, %{{.*}}: f32, %{{.*}}: f32, %{{.*}}: index, %[[KEY:.*]]: index,
// CHECK: %[[GAIN:.*]] = attn.read
// CHECK-DAG: %[[DX:.*]] = arith.mulf %[[DS]], %[[GAIN]]
// CHECK-DAG: %[[TERM:.*]] = arith.mulf %[[DS]], %[[X]]
// CHECK: attn.accumulate %[[TERM]] into 0[%[[KEY]] : index]
// CHECK: attn.yield %[[DX]]
!x = tensor<?x8xf32>
func.func @biased(%q: !x, %k: !x, %v: !x, %gain: tensor<?xf32>) -> !x
    attributes {attn.gradient = {wrt = [0, "arg3"]}} {
  %c0 = arith.constant 0 : index
  %queries = tensor.dim %q, %c0 : !x
  %empty = tensor.empty(%queries) : !x
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x)
      captures(%gain : tensor<?xf32>) outs(%empty : !x)
  score {
  ^bb0(%x: f32, %query: index, %key: index, %table: !attn.table<1, f32>):
    %factor = attn.read %table[%key : index] : !attn.table<1, f32>
    %score = arith.mulf %x, %factor : f32
    attn.yield %score : f32
  } -> !x
  return %out : !x
}

// -----

// A product is saved after its bias, in 16 bits, and what follows is computed
// again. The last product is not saved, since no rule reads it.
// CHECK-LABEL: func @layers_forward
// CHECK-SAME: -> (tensor<4x8xf16>, tensor<4x8xf16> {attn.name = "saved0", attn.saved})
// CHECK-LABEL: func @layers_backward
// CHECK-SAME: %[[SAVED:[a-z0-9]*]]: tensor<4x8xf16> {attn.name = "saved0"}
// CHECK-NOT: attn.matmul
// CHECK: math.tanh %[[SAVED]]
!x = tensor<4x8xf16>
!w = tensor<8x8xf16>
func.func @layers(%x: !x, %w: !w, %bias: !x) -> !x {
  %0 = attn.matmul %x, %w : (!x, !w) -> tensor<4x8xf32>
  %1 = arith.truncf %0 : tensor<4x8xf32> to !x
  %2 = arith.addf %1, %bias : !x
  %3 = math.tanh %2 : !x
  %4 = attn.matmul %3, %w : (!x, !w) -> !x
  return %4 : !x
}

// -----

// Scores are not saved, even where nothing has fused.
// CHECK-LABEL: func @plain_forward
// CHECK-SAME: -> tensor<4x4xf32> attributes
!x = tensor<4x4xf32>
func.func @plain(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !x
  %weights = attn.softmax %dots : !x
  %out = attn.matmul %weights, %v : (!x, !x) -> !x
  return %out : !x
}

// -----

// A running sum and a gather reverse into the forms that take linear time.
// CHECK-LABEL: func @sparse_backward
// CHECK: ^bb0(%{{.*}}: f32, %[[SUM:[a-z0-9_]*]]: f32):
// CHECK: %[[LATER:.*]] = arith.cmpi sge
// CHECK: %[[MORE:.*]] = arith.addf %[[SUM]]
// CHECK: arith.select %[[LATER]], %[[MORE]], %[[SUM]]
// CHECK: ^bb0(%{{.*}}: index, %{{.*}}: f32, %[[SUM:[a-z0-9_]*]]: f32):
// CHECK: %[[NAMED:.*]] = arith.cmpi eq
// CHECK: %[[MORE:.*]] = arith.addf %[[SUM]]
// CHECK: arith.select %[[NAMED]], %[[MORE]], %[[SUM]]
!x = tensor<8xf32>
#running = [affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>]
func.func @sparse(%table: !x, %ids: tensor<8xindex>) -> !x {
  %zeros = arith.constant dense<0.0> : !x
  %found = linalg.map ins(%ids : tensor<8xindex>) outs(%zeros : !x)
      (%id: index, %unused: f32) {
    %element = tensor.extract %table[%id] : !x
    linalg.yield %element : f32
  }
  %sums = linalg.generic {indexing_maps = #running, iterator_types = ["parallel", "reduction"]}
      ins(%found : !x) outs(%zeros : !x) {
  ^bb0(%term: f32, %sum: f32):
    %i = linalg.index 0 : index
    %k = linalg.index 1 : index
    %counts = arith.cmpi sle, %k, %i : index
    %more = arith.addf %sum, %term : f32
    %next = arith.select %counts, %more, %sum : f32
    linalg.yield %next : f32
  } -> !x
  return %sums : !x
}
