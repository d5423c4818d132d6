// A decay is known by its algebra, whatever the predicate and however the exponent is spelled.
// RUN: attn-opt %s --attn-fuse --verify-diagnostics -o /dev/null

!x = tensor<64x8xf32>
!scores = tensor<64x64xf32>
#same = affine_map<(i, j) -> (i, j)>
#each = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}

func.func @unsigned_and_negated(%q: !x, %k: !x, %v: !x, %rate: f32) -> !x {
  // expected-remark @+1 {{in linear time}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %weights = linalg.generic #each ins(%dots : !scores) outs(%dots : !scores) {
  ^bb0(%s: f32, %unused: f32):
    %query = linalg.index 0 : index
    %key = linalg.index 1 : index
    %whole_i = arith.index_cast %query : index to i32
    %whole_j = arith.index_cast %key : index to i32
    %i = arith.sitofp %whole_i : i32 to f32
    %j = arith.sitofp %whole_j : i32 to f32
    %zero = arith.constant 0.0 : f32
    %age = arith.subf %j, %i : f32
    %exponent = arith.divf %age, %rate : f32
    %power = math.exp %exponent : f32
    %decayed = arith.mulf %s, %power : f32
    %test = arith.cmpi ult, %query, %key : index
    %weight = arith.select %test, %zero, %decayed : f32
    linalg.yield %weight : f32
  } -> !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}

func.func @floats_multiplied_out(%q: !x, %k: !x, %v: !x, %rate: f32) -> !x {
  // expected-remark @+1 {{in linear time}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %weights = linalg.generic #each ins(%dots : !scores) outs(%dots : !scores) {
  ^bb0(%s: f32, %unused: f32):
    %query = linalg.index 0 : index
    %key = linalg.index 1 : index
    %whole_i = arith.index_cast %query : index to i32
    %whole_j = arith.index_cast %key : index to i32
    %i = arith.sitofp %whole_i : i32 to f32
    %j = arith.sitofp %whole_j : i32 to f32
    %zero = arith.constant 0.0 : f32
    %then = arith.mulf %j, %rate : f32
    %now = arith.mulf %rate, %i : f32
    %exponent = arith.subf %then, %now : f32
    %power = math.exp %exponent : f32
    %decayed = arith.mulf %s, %power : f32
    %test = arith.cmpf ugt, %i, %j : f32
    %weight = arith.select %test, %decayed, %zero : f32
    linalg.yield %weight : f32
  } -> !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}

func.func @unsigned_difference(%q: !x, %k: !x, %v: !x, %rate: f32) -> !x {
  // expected-remark @+1 {{the mask is not just causal}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %weights = linalg.generic #each ins(%dots : !scores) outs(%dots : !scores) {
  ^bb0(%s: f32, %unused: f32):
    %query = linalg.index 0 : index
    %key = linalg.index 1 : index
    %whole_i = arith.index_cast %query : index to i32
    %whole_j = arith.index_cast %key : index to i32
    %i = arith.sitofp %whole_i : i32 to f32
    %j = arith.sitofp %whole_j : i32 to f32
    %zero = arith.constant 0.0 : f32
    %age = arith.subf %j, %i : f32
    %exponent = arith.divf %age, %rate : f32
    %power = math.exp %exponent : f32
    %decayed = arith.mulf %s, %power : f32
    %gap = arith.subi %whole_j, %whole_i : i32
    %one = arith.constant 1 : i32
    %test = arith.cmpi ult, %gap, %one : i32
    %weight = arith.select %test, %decayed, %zero : f32
    linalg.yield %weight : f32
  } -> !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}

func.func @rate_of_the_query(%q: !x, %k: !x, %v: !x, %rate: f32) -> !x {
  // expected-remark @+1 {{does not change by one factor}}
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %weights = linalg.generic #each ins(%dots : !scores) outs(%dots : !scores) {
  ^bb0(%s: f32, %unused: f32):
    %query = linalg.index 0 : index
    %key = linalg.index 1 : index
    %whole_i = arith.index_cast %query : index to i32
    %whole_j = arith.index_cast %key : index to i32
    %i = arith.sitofp %whole_i : i32 to f32
    %j = arith.sitofp %whole_j : i32 to f32
    %zero = arith.constant 0.0 : f32
    %exponent = arith.mulf %i, %j : f32
    %power = math.exp %exponent : f32
    %decayed = arith.mulf %s, %power : f32
    %test = arith.cmpi sle, %key, %query : index
    %weight = arith.select %test, %decayed, %zero : f32
    linalg.yield %weight : f32
  } -> !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}
