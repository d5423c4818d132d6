// A broadcast that is decided at the call moves from the scores to what they are made of.
// RUN: attn-opt %s --attn-raise | FileCheck %s

!x = tensor<?x4x4xf32>

// CHECK-LABEL: @batch(
// CHECK-DAG: %[[Q:.*]] = tensor.extract_slice %arg0{{.*}} {attn.stretch = 0
// CHECK-DAG: %[[K:.*]] = tensor.extract_slice %arg1{{.*}} {attn.stretch = 0
// CHECK: %[[DOTS:.*]] = attn.matmul %[[Q]], %[[K]]
// CHECK-NEXT: %[[CAPPED:.*]] = math.tanh %[[DOTS]]
// CHECK-NEXT: %[[MASKED:.*]] = attn.mask %[[CAPPED]]
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %[[MASKED]]
// CHECK-NEXT: return %[[WEIGHTS]]
func.func @batch(%q: !x, %k: !x, %size: index, %step: index) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !x
  %capped = math.tanh %dots : !x
  %masked = attn.mask %capped causal top_left : !x
  %weights = attn.softmax %masked : !x
  %0 = tensor.extract_slice %weights[0, 0, 0] [%size, 4, 4] [%step, 1, 1] {attn.stretch = 0} : !x to !x
  return %0 : !x
}

// A position along the stretch is then counted in steps.

// CHECK-LABEL: @position(
// CHECK: attn.matmul
// CHECK-NOT: tensor.extract_slice
// CHECK: %[[AT:.*]] = linalg.index 0
// CHECK-NEXT: arith.muli %[[AT]], %arg3
// CHECK-NOT: tensor.extract_slice
func.func @position(%q: !x, %k: !x, %size: index, %step: index) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !x
  %scores = linalg.map ins(%dots : !x) outs(%dots : !x) (%s: f32, %unused: f32) {
    %b = linalg.index 0 : index
    %whole = arith.index_cast %b : index to i32
    %real = arith.sitofp %whole : i32 to f32
    %sum = arith.addf %s, %real : f32
    linalg.yield %sum : f32
  }
  %0 = tensor.extract_slice %scores[0, 0, 0] [%size, 4, 4] [%step, 1, 1] {attn.stretch = 0} : !x to !x
  return %0 : !x
}

// CHECK-LABEL: @not_of_attention(
// CHECK-NEXT: %[[CAPPED:.*]] = math.tanh %arg0
// CHECK-NEXT: tensor.extract_slice %[[CAPPED]]
func.func @not_of_attention(%x: !x, %size: index, %step: index) -> !x {
  %capped = math.tanh %x : !x
  %0 = tensor.extract_slice %capped[0, 0, 0] [%size, 4, 4] [%step, 1, 1] {attn.stretch = 0} : !x to !x
  return %0 : !x
}

!any = tensor<?x?xf32>

// CHECK-LABEL: @keys_of_a_softmax(
// CHECK-NEXT: %[[WEIGHTS:.*]] = attn.softmax %arg0
// CHECK-NEXT: tensor.extract_slice %[[WEIGHTS]]
func.func @keys_of_a_softmax(%x: !any, %rows: index, %size: index, %step: index) -> !any {
  %weights = attn.softmax %x : !any
  %0 = tensor.extract_slice %weights[0, 0] [%rows, %size] [1, %step] {attn.stretch = 1} : !any to !any
  return %0 : !any
}

// CHECK-LABEL: @queries_of_a_causal_mask(
// CHECK: %[[MASKED:.*]] = attn.mask %arg0
// CHECK: %[[STRETCHED:.*]] = tensor.extract_slice %[[MASKED]]
// CHECK-NEXT: attn.softmax %[[STRETCHED]]
func.func @queries_of_a_causal_mask(%x: !any, %keys: index, %size: index, %step: index) -> !any {
  %masked = attn.mask %x causal top_left : !any
  %weights = attn.softmax %masked : !any
  %0 = tensor.extract_slice %weights[0, 0] [%size, %keys] [%step, 1] {attn.stretch = 0} : !any to !any
  return %0 : !any
}
