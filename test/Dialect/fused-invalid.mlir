// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

func.func @attention_c1(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf16>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{needs Q, K and V of one element type}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf16>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c2_width(%q: tensor<2x3x8xf32>, %k: tensor<2x5x4xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{has widths that differ: Q is [2, 3, 8], K [2, 5, 4], V [2, 5, 8] and the output [2, 3, 8]}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x4xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c2_length(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x6x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{has lengths that differ}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x6x8xf32>)
      outs(%o : tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c2_rank(%q: tensor<2x3x8xf32>, %k: tensor<8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{needs matrices}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c3(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>, %t: tensor<3x4xi32>) {
  // expected-error @+1 {{needs four dimensions with a page table}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      pages(%t : tensor<3x4xi32>) outs(%o : tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c4(%q: tensor<2x3x8xf32>, %k: tensor<3x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{has a batch size that does not divide the output's}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<3x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c5(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>, %l: tensor<2x5xf32>) {
  // expected-error @+1 {{needs a log-sum-exp of [2, 3], not [2, 5]}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o, %l : tensor<2x3x8xf32>, tensor<2x5xf32>) -> tensor<2x3x8xf32>, tensor<2x5xf32>
  return
}

// -----

func.func @attention_c6(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{has a layout that does not permute its operand}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) {key_layout = array<i64: 0, 0, 2>} -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c7_arguments(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{needs a score region that takes 'f32', 'index', 'index', 'index'}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) score {
  ^bb0(%s: f32):
    attn.yield %s : f32
  } -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c7_result(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{needs a mask region that yields 'i1'}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) mask {
  ^bb0(%h: index, %i: index, %j: index):
    attn.yield %i : index
  } -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c8(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) score {
  ^bb0(%s: f32, %h: index, %i: index, %j: index):
    // expected-error @+1 {{is not allowed in a score region}}
    %t = tensor.empty() : tensor<f32>
    attn.yield %s : f32
  } -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c9(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>, %x: f32) {
  // expected-note @+1 {{required by region isolation}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) score {
  ^bb0(%s: f32, %h: index, %i: index, %j: index):
    // expected-error @+1 {{using value defined outside the region}}
    attn.yield %x : f32
  } -> tensor<2x3x8xf32>
  return
}

// -----

func.func @attention_c10(%q: tensor<2x3x8xf32>, %k: tensor<2x5x8xf32>,
    %v: tensor<2x5x8xf32>, %o: tensor<2x3x8xf32>) {
  // expected-error @+1 {{needs a positive finite scale}}
  attn.attention ins(%q, %k, %v : tensor<2x3x8xf32>, tensor<2x5x8xf32>, tensor<2x5x8xf32>)
      outs(%o : tensor<2x3x8xf32>) {scale = -1.0} -> tensor<2x3x8xf32>
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c11_softmax(%x: !x, %r: tensor<4xf32>) {
  // expected-error @+1 {{needs a reduction if and only if}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x, %r : !x, tensor<4xf32>)
      reduction sum -> !x, tensor<4xf32>
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c11_missing(%x: !x, %r: tensor<4xf32>) {
  // expected-error @+1 {{needs a reduction if and only if}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x, %r : !x, tensor<4xf32>)
      {unnormalized} -> !x, tensor<4xf32>
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c11_type(%x: !x, %r: tensor<4xf16>) {
  // expected-error @+1 {{needs an f32 output for its reduction}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x, %r : !x, tensor<4xf16>)
      reduction max {unnormalized} -> !x, tensor<4xf16>
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c11_yield(%x: !x) {
  // expected-error @+1 {{needs a score region that yields 'f32'}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {unnormalized} score {
  ^bb0(%s: f32, %i: index, %j: index):
    attn.yield %s, %s : f32, f32
  } -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c12_groups(%x: !x) {
  // expected-error @+1 {{cannot divide the rows of [4, 8] into 3 groups}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) epilogue {
  ^bb0(%y: f32, %i: index, %c: index):
    %z = attn.normalize %y {groups = 3, epsilon = 0.0}
    attn.yield %z : f32
  } -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c13(%x: !x) {
  // expected-error @+1 {{may have a weight region only with a softmax}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {unnormalized} weight {
  ^bb0(%w: f32, %i: index, %j: index):
    attn.yield %w : f32
  } -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c14_count(%x: !x) {
  // expected-error @+1 {{needs 2 to 4 segments, not 1}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {segments = array<i64: 8>} -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c14_sum(%x: !x) {
  // expected-error @+1 {{add up to a static width: they are [4, 5], and Q is [4, 8]}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {segments = array<i64: 4, 5>} -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c14_region(%x: !x) {
  // expected-error @+1 {{needs a score region to combine its segments}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {segments = array<i64: 3, 5>} -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c7_segments(%x: !x) {
  // expected-error @+1 {{needs a score region that takes 'f32', 'f32', 'index', 'index'}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) outs(%x : !x) {segments = array<i64: 3, 5>} score {
  ^bb0(%s: f32, %i: index, %j: index):
    attn.yield %s : f32
  } -> !x
  return
}

// -----

func.func @read_c1(%t: !attn.table<2, f32>, %i: index) {
  // expected-error @+1 {{needs 2 indices, not 1}}
  attn.read %t[%i : index] : !attn.table<2, f32>
  return
}

// -----

func.func @require_c1(%c: i1) {
  // expected-error @+1 {{needs one value for each}}
  attn.require %c, "{} keys"
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c15_stored(%x: !x) {
  // expected-error @+1 {{needs an attn.placeholder as operand 1, which has a load region}}
  attn.attention ins(%x, %x, %x : !x, !x, !x) captures(%x : !x) outs(%x : !x) load_key {
  ^bb0(%j: index, %c: index, %t: !attn.table<2, f32>):
    %e = attn.read %t[%j, %c : index, index] : !attn.table<2, f32>
    attn.yield %e : f32
  } -> !x
  return
}

// -----

!x = tensor<4x8xf32>
func.func @attention_c15_arguments(%x: !x) {
  %v = attn.placeholder() : !x
  // expected-error @+1 {{needs a load region that takes 'index', 'index'}}
  attn.attention ins(%x, %x, %v : !x, !x, !x) outs(%x : !x) load_value {
  ^bb0(%e: f32, %j: index, %c: index):
    attn.yield %e : f32
  } -> !x
  return
}

// -----

!x = tensor<4x4xf32>
func.func @attention_c15_layout(%x: !x) {
  %k = attn.placeholder() : !x
  // expected-error @+1 {{cannot give a layout to an operand that it computes}}
  attn.attention ins(%x, %k, %x : !x, !x, !x) outs(%x : !x) {key_layout = array<i64: 1, 0>} load_key {
  ^bb0(%j: index, %c: index):
    %e = arith.constant 1.0 : f32
    attn.yield %e : f32
  } -> !x
  return
}

// -----

!x = tensor<1x1x4x8xf32>
func.func @attention_c15_pages(%x: !x, %table: tensor<1x1xi32>) {
  %k = attn.placeholder() : !x
  // expected-error @+1 {{cannot have pages and compute K or V}}
  attn.attention ins(%x, %k, %x : !x, !x, !x) pages(%table : tensor<1x1xi32>) outs(%x : !x) load_key {
  ^bb0(%p: index, %h: index, %j: index, %c: index):
    %e = arith.constant 1.0 : f32
    attn.yield %e : f32
  } -> !x
  return
}

// -----

func.func @placeholder_c1() {
  // expected-error @+1 {{needs 1 sizes, not 0}}
  attn.placeholder() : tensor<?x8xf32>
  return
}

// -----

func.func @placeholder_c2() -> tensor<4x8xf32> {
  // expected-error @+1 {{has no elements for func.return to read}}
  %x = attn.placeholder() : tensor<4x8xf32>
  return %x : tensor<4x8xf32>
}

// -----

!x = tensor<4x4xf32>
func.func @product_c7(%x: !x) {
  // expected-error @+1 {{needs no load region, or one for the input and one for each weight}}
  attn.product ins(%x : !x) weights(%x : !x) outs(%x : !x) epilogues {} loads {} -> !x
  return
}
