// RUN: attn-opt %s --attn-fuse-reductions | FileCheck %s

!x = tensor<?x8xf32>
!s = tensor<?x?xf32>
!rows = tensor<?xf32>

// A hidden score is −inf, which leaves a maximum as it is.
// CHECK-LABEL: @maximum
// CHECK-NOT: attn.matmul
// CHECK: attn.attention ins(%arg0, %arg1, {{.*}} reduction max {unnormalized} mask {
func.func @maximum(%q: !x, %k: !x, %start: !rows) -> !rows {
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %masked = attn.mask %dots causal top_left : !s
  %0 = linalg.reduce {arith.maximumf} ins(%masked : !s) outs(%start : !rows) dimensions = [1]
  return %0 : !rows
}

// But it does change a minimum.
// CHECK-LABEL: @minimum
// CHECK: reduction max {unnormalized} score {
// CHECK: arith.select
// CHECK: arith.negf
// CHECK-NOT: mask
func.func @minimum(%q: !x, %k: !x, %start: !rows) -> !rows {
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %masked = attn.mask %dots causal top_left : !s
  %0 = linalg.reduce {arith.minimumf} ins(%masked : !s) outs(%start : !rows) dimensions = [1]
  return %0 : !rows
}

// A sum over the queries is one over the keys, with Q and K in each other's place.
// CHECK-LABEL: @columns
// CHECK: attn.attention ins(%arg1, %arg0, {{.*}} reduction sum
func.func @columns(%q: !x, %k: !x, %start: !rows) -> !rows {
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %powers = math.exp %dots : !s
  %0 = linalg.reduce {arith.addf} ins(%powers : !s) outs(%start : !rows) dimensions = [0]
  return %0 : !rows
}

// CHECK-LABEL: @shared_pass
// CHECK: attn.attention ins(%arg0, %arg1, %arg2 {{.*}} reduction sum {unnormalized} score {
// CHECK: %[[WEIGHT:.*]] = math.tanh
// CHECK-NEXT: %[[MAGNITUDE:.*]] = math.absf %[[WEIGHT]]
// CHECK-NEXT: attn.yield %[[WEIGHT]], %[[MAGNITUDE]]
// CHECK-NOT: attn.attention
func.func @shared_pass(%q: !x, %k: !x, %v: !x, %empty: !x, %start: !rows) -> (!x, !rows) {
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) {unnormalized} score {
  ^bb0(%score: f32, %query: index, %key: index):
    %weight = math.tanh %score : f32
    attn.yield %weight : f32
  } -> !x
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %weights = math.tanh %dots : !s
  %magnitudes = math.absf %weights : !s
  %0 = linalg.reduce {arith.addf} ins(%magnitudes : !s) outs(%start : !rows) dimensions = [1]
  return %out, %0 : !x, !rows
}

// The two write one mask in opposite ways, and the shared pass still has it.
// CHECK-LABEL: @shared_mask
// CHECK: attn.attention ins(%arg0, %arg1, %arg2 {{.*}} reduction sum
// CHECK-NOT: arith.select
// CHECK: } mask {
func.func @shared_mask(%q: !x, %k: !x, %v: !x, %empty: !x, %start: !rows) -> (!x, !rows) {
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x) {unnormalized} mask {
  ^bb0(%query: index, %key: index):
    %past = arith.cmpi sle, %key, %query : index
    attn.yield %past : i1
  } -> !x
  %zero = arith.constant 0.0 : f32
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %weights = linalg.map ins(%dots : !s) outs(%dots : !s) (%score: f32, %old: f32) {
    %query = linalg.index 0 : index
    %key = linalg.index 1 : index
    %future = arith.cmpi sgt, %key, %query : index
    %weight = arith.select %future, %zero, %score : f32
    linalg.yield %weight : f32
  }
  %0 = linalg.reduce {arith.addf} ins(%weights : !s) outs(%start : !rows) dimensions = [1]
  return %out, %0 : !x, !rows
}

// CHECK-LABEL: @log_sum_exp
// CHECK: %[[FUSED:.*]]:2 = attn.attention
// CHECK: return %[[FUSED]]#1
func.func @log_sum_exp(%q: !x, %k: !x) -> !rows {
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %0 = attn.logsumexp %dots : !s -> !rows
  return %0 : !rows
}

// Neither a product that no attention made nor a returned one is computed twice.
// CHECK-LABEL: @stored_anyway
// CHECK-NOT: attn.attention
func.func @stored_anyway(%q: !x, %k: !x, %start: !rows) -> (!s, !rows, !rows) {
  %dots = attn.matmul %q, %k transpose_rhs {attn.scores} : (!x, !x) -> !s
  %other = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !s
  %0 = linalg.reduce {arith.addf} ins(%dots : !s) outs(%start : !rows) dimensions = [1]
  %1 = linalg.reduce {arith.addf} ins(%other : !s) outs(%start : !rows) dimensions = [1]
  return %dots, %0, %1 : !s, !rows, !rows
}
