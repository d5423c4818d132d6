// RUN: attn-opt %s --attn-fuse-attention | FileCheck %s

!x = tensor<?x16xf32>
!s = tensor<?x?xf32>
!rows = tensor<?xf32>

// tanh(exp(−inf)) is 0, so the mask is found behind any function.
// CHECK-LABEL: @any_function
// CHECK: attn.attention ins(%arg0, %arg1, %arg2 {{.*}} {unnormalized} score {
// CHECK-NOT: arith.select
// CHECK: } mask {
func.func @any_function(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %masked = attn.mask %dots causal top_left : !s
  %powers = math.exp %masked : !s
  %weights = math.tanh %powers : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// cos(exp(−inf)) is 1.
// CHECK-LABEL: @hidden_keys_count
// CHECK: arith.select
// CHECK-NOT: mask
// CHECK: return
func.func @hidden_keys_count(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %masked = attn.mask %dots causal top_left : !s
  %powers = math.exp %masked : !s
  %weights = math.cos %powers : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @fifth_power
// CHECK-COUNT-3: arith.mulf
// CHECK-NEXT: attn.yield
func.func @fifth_power(%q: !x, %k: !x, %v: !x) -> !x {
  %five = arith.constant 5.0 : f32
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %weights = linalg.map ins(%dots : !s) outs(%dots : !s) (%score: f32, %old: f32) {
    %power = math.powf %score, %five : f32
    linalg.yield %power : f32
  }
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @row_factor
// CHECK: %[[SUM:.*]] = attn.attention ins(%arg0, %arg1, %arg2 : {{[^)]*}}) outs
// CHECK: linalg.generic {{.*}} outs(%[[SUM]]
// CHECK: arith.divf
func.func @row_factor(%q: !x, %k: !x, %v: !x, %divisor: !rows) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %spread = linalg.broadcast ins(%divisor : !rows) outs(%dots : !s) dimensions = [1]
  %weights = arith.divf %dots, %spread : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @gated_weights
// CHECK: attn.attention {{.*}} weight {
// CHECK-NEXT: ^bb0(%[[W:[^:]*]]: f32
// CHECK-NEXT: %[[GATE:.*]] = attn.read
// CHECK-NEXT: arith.mulf %[[W]], %[[GATE]]
func.func @gated_weights(%q: !x, %k: !x, %v: !x, %gate: !s) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %p = attn.softmax %dots : !s
  %weights = arith.mulf %p, %gate : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// Each softmax gets a plain kernel, and the factor waits for the finished rows.
// CHECK-LABEL: @difference
// CHECK: attn.attention ins(%arg0, %arg1, %arg2 {{[^{]*}} -> tensor
// CHECK: attn.attention ins(%arg1, %arg0, %arg2 {{[^{]*}} -> tensor
// CHECK: arith.negf
// CHECK: arith.addf
func.func @difference(%q: !x, %k: !x, %v: !x, %lambda: f32) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %others = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !s
  %first = attn.softmax %dots : !s
  %second = attn.softmax %others : !s
  %less = attn.scale %second by %lambda : !s
  %weights = arith.subf %first, %less : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// The rows' maxima and sums are left for attn-fuse-reductions.
// CHECK-LABEL: @squared_weights
// CHECK: attn.matmul {{.*}} {attn.scores}
// CHECK: arith.maximumf
// CHECK: attn.attention {{.*}} {unnormalized} score {
// CHECK: math.exp
func.func @squared_weights(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %p = attn.softmax %dots : !s
  %weights = arith.mulf %p, %p : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @two_products
// CHECK-COUNT-2: tensor.concat
// CHECK: attn.attention {{.*}} {segments = array<i64: 16, 16>} score {
// CHECK-NEXT: ^bb0(%[[A:[^:]*]]: f32, %[[B:[^:]*]]: f32
// CHECK-NEXT: arith.maximumf %[[A]], %[[B]]
func.func @two_products(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %flipped = linalg.transpose ins(%dots : !s) outs(%dots : !s) permutation = [1, 0]
  %higher = arith.maximumf %dots, %flipped : !s
  %p = attn.softmax %higher : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @sum_of_products
// CHECK: attn.attention ins({{.*}} : tensor<?x32xf32>, tensor<?x32xf32>, {{.*}} {scale = 5.000000e-01 : f64} -> tensor
func.func @sum_of_products(%q: !x, %k: !x, %q2: !x, %k2: !x, %v: !x) -> !x {
  %first = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %second = attn.matmul %q2, %k2 transpose_rhs : (!x, !x) -> !s
  %sum = arith.addf %first, %second : !s
  %scaled = attn.scale %sum by 0.5 : !s
  %p = attn.softmax %scaled : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @distance
// CHECK: attn.attention {{.*}} captures(%arg0, %arg1
// CHECK-COUNT-3: math.absf
// CHECK-NOT: math.absf
!points = tensor<?x3xf32>
func.func @distance(%q: !points, %k: !points, %v: !x, %start: !s) -> !x {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%start : !s) -> !s
  %scores = linalg.generic {
      indexing_maps = [affine_map<(i, j, c) -> (i, c)>, affine_map<(i, j, c) -> (j, c)>,
                       affine_map<(i, j, c) -> (i, j)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%q, %k : !points, !points) outs(%zeros : !s) {
  ^bb0(%a: f32, %b: f32, %total: f32):
    %difference = arith.subf %a, %b : f32
    %magnitude = math.absf %difference : f32
    %sum = arith.addf %total, %magnitude : f32
    linalg.yield %sum : f32
  } -> !s
  %p = attn.softmax %scores : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}

// Q and K were widened from V's type, so the kernel reads them as they were.
// CHECK-LABEL: @widened
// CHECK: attn.attention ins(%arg0, %arg1, %arg2
!half = tensor<?x16xbf16>
func.func @widened(%q: !half, %k: !half, %v: !half) -> !half {
  %wide_q = arith.extf %q : !half to !x
  %wide_k = arith.extf %k : !half to !x
  %dots = attn.matmul %wide_q, %wide_k transpose_rhs : (!x, !x) -> !s
  %p = attn.softmax %dots : !s
  %out = attn.matmul %p, %v : (!s, !half) -> !half
  return %out : !half
}

// CHECK-LABEL: @perceptron
// CHECK-NOT: attn.attention
// CHECK: return
!batch = tensor<?x?x16xf32>
!matrix = tensor<16x16xf32>
func.func @perceptron(%x: !batch, %up: !matrix, %down: !matrix) -> !batch {
  %hidden = attn.matmul %x, %up transpose_rhs : (!batch, !matrix) -> !batch
  %active = math.tanh %hidden : !batch
  %out = attn.matmul %active, %down : (!batch, !matrix) -> !batch
  return %out : !batch
}

// The kernel gets just the rows of Q and K that the slice needs.
// CHECK-LABEL: @sliced_scores
// CHECK: %[[ROOM:.*]] = tensor.empty(%arg3) : tensor<?x16xf32>
// CHECK: %[[Q:.*]] = linalg.generic {{.*}} outs(%[[ROOM]]
// CHECK: tensor.extract %arg0
// CHECK: attn.attention ins(%[[Q]],
func.func @sliced_scores(%q: !x, %k: !x, %v: !x, %queries: index, %keys: index) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %some = tensor.extract_slice %dots[0, 0] [%queries, %keys] [1, 1] : !s to !s
  %p = attn.softmax %some : !s
  %out = attn.matmul %p, %v : (!s, !x) -> !x
  return %out : !x
}
