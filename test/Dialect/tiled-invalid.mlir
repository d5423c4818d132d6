// Each function breaks the constraint of Spec.md that it is named after.
// RUN: attn-opt %s --split-input-file --verify-diagnostics

!m = memref<4x8xf32>
func.func @partial_c1_shapes(%m: !m, %k: memref<4x7xf32>, %r: memref<5xf32>, %i: index, %all: i1) {
  // expected-error @+1 {{has widths that differ}}
  attn.partial ins(%m, %k, %m : !m, memref<4x7xf32>, !m) outs(%m : !m)
      at [%i] queries %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s, %all : i32, i32, i1
  }
  return
}

// -----

!m = memref<4x8xf32>
func.func @partial_c1_coordinates(%m: !m, %k: !m, %r: memref<5xf32>, %i: index, %all: i1) {
  // expected-error @+1 {{needs a mask region that takes 'i32', 'i32'}}
  attn.partial ins(%m, %k, %m : !m, !m, !m) outs(%m : !m)
      at [%i] queries %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s, %all : i32, i32, i1
  } mask {
  ^bb0(%q: index, %j: index):
    attn.yield %all : i1
  }
  return
}

// -----

!m = memref<4x8xf32>
func.func @partial_c1_isolation(%m: !m, %k: !m, %r: memref<5xf32>, %i: index, %all: i1) {
  attn.partial ins(%m, %k, %m : !m, !m, !m) outs(%m : !m)
      at [%i] queries %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s, %all : i32, i32, i1
  } mask {
  ^bb0(%q: i32, %j: i32):
    // expected-error @+1 {{uses a value that is not captured}}
    attn.yield %all : i1
  }
  return
}

// -----

!m = memref<4x8xf32>
func.func @partial_c2(%m: !m, %k: !m, %r: memref<5xf32>, %i: index, %all: i1) {
  // expected-error @+1 {{needs 1 coordinates, not 2}}
  attn.partial ins(%m, %k, %m : !m, !m, !m) outs(%m : !m)
      at [%i, %i] queries %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s, %all : i32, i32, i1
  }
  return
}

// -----

!m = memref<4x8xf32>
func.func @partial_c3(%m: !m, %k: !m, %r: memref<5xf32>, %i: index, %all: i1) {
  // expected-error @+1 {{covers several heads of an output that has none}}
  attn.partial ins(%m, %k, %m : !m, !m, !m) outs(%m : !m)
      at [%i] queries %i heads %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s, %all : i32, i32, i1
  }
  return
}

// -----

!m = memref<4x8xf32>
func.func @partial_c4(%m: !m, %k: !m, %r: memref<5xf32>, %i: index, %all: i1) {
  // expected-error @+1 {{needs 2 statistics of [4]}}
  attn.partial ins(%m, %k, %m : !m, !m, !m) outs(%m : !m) statistics(%r, %r : memref<5xf32>, memref<5xf32>)
      at [%i] queries %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s, %all : i32, i32, i1
  }
  return
}

// -----

!m = memref<4x8xf32>
func.func @partial_c5(%m: !m, %k: !m, %r: memref<5xf32>, %i: index, %all: i1) {
  // expected-error @+1 {{needs a keys region from a step to a begin, an end and an i1}}
  attn.partial ins(%m, %k, %m : !m, !m, !m) outs(%m : !m)
      at [%i] queries %i steps %i
      {scale = 1.0, schedule = #attn.schedule<key_loop = lanes, query_tile = 8, key_tile = 8>} keys {
  ^bb0(%s: i32):
    attn.yield %s, %s : i32, i32
  }
  return
}

// -----

// expected-error @+1 {{tiles must have 1 to 1024 queries and keys, not 0 and 8}}
#schedule_c1 = #attn.schedule<key_loop = lanes, query_tile = 0, key_tile = 8>
