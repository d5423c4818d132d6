// Graphs at the edges of what attn-fuse matches.
// RUN: %python %S/Inputs/check_entries.py %s

// One query and one key.
func.func @single_key(%q: tensor<1x1x1x8xf32>, %k: tensor<1x1x1x8xf32>, %v: tensor<1x1x1x8xf32>)
    -> tensor<1x1x1x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>) -> tensor<1x1x1x1xf32>
  %scores = attn.mask %dots causal bottom_right : tensor<1x1x1x1xf32>
  %weights = attn.softmax %scores : tensor<1x1x1x1xf32>
  %out = attn.matmul %weights, %v
      : (tensor<1x1x1x1xf32>, tensor<1x1x1x8xf32>) -> tensor<1x1x1x8xf32>
  return %out : tensor<1x1x1x8xf32>
}

// Only V has a batch.
func.func @batched_values(%q: tensor<20x8xf32>, %k: tensor<30x8xf32>, %v: tensor<3x2x30x8xf32>,
    %keep: tensor<30xi1>) -> tensor<3x2x20x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<20x8xf32>, tensor<30x8xf32>) -> tensor<20x30xf32>
  %scores = attn.mask %dots where %keep : tensor<20x30xf32>, tensor<30xi1>
  %weights = attn.softmax %scores : tensor<20x30xf32>
  %out = attn.matmul %weights, %v
      : (tensor<20x30xf32>, tensor<3x2x30x8xf32>) -> tensor<3x2x20x8xf32>
  return %out : tensor<3x2x20x8xf32>
}

// Q and K broadcast against each other, and each head has its own mask.
func.func @broadcast_decode(%q: tensor<1x4x2x8xf32>, %k: tensor<3x1x3000x8xf32>,
    %v: tensor<3000x8xf32>, %keep: tensor<4x1x3000xi1>) -> tensor<3x4x2x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<1x4x2x8xf32>, tensor<3x1x3000x8xf32>) -> tensor<3x4x2x3000xf32>
  %scores = attn.mask %dots where %keep : tensor<3x4x2x3000xf32>, tensor<4x1x3000xi1>
  %weights = attn.softmax %scores : tensor<3x4x2x3000xf32>
  %out = attn.matmul %weights, %v
      : (tensor<3x4x2x3000xf32>, tensor<3000x8xf32>) -> tensor<3x4x2x8xf32>
  return %out : tensor<3x4x2x8xf32>
}

// K and V group the heads differently.
func.func @unequal_groups(%q: tensor<2x12x1x8xf32>, %k: tensor<2x4x50x8xf32>,
    %v: tensor<2x6x50x8xf32>) -> tensor<2x12x1x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs grouped
      : (tensor<2x12x1x8xf32>, tensor<2x4x50x8xf32>) -> tensor<2x12x1x50xf32>
  %weights = attn.softmax %dots : tensor<2x12x1x50xf32>
  %out = attn.matmul %weights, %v grouped
      : (tensor<2x12x1x50xf32>, tensor<2x6x50x8xf32>) -> tensor<2x12x1x8xf32>
  return %out : tensor<2x12x1x8xf32>
}

// More heads share K and V than fit one tile.
func.func @multi_query(%q: tensor<2x20x3x8xf16>, %k: tensor<2x1x50x8xf16>,
    %v: tensor<2x1x50x8xf16>, %b: tensor<20x1x50xf16>, %sink: tensor<20xf16>) -> tensor<2x20x3x8xf16> {
  %dots = attn.matmul %q, %k transpose_rhs grouped
      : (tensor<2x20x3x8xf16>, tensor<2x1x50x8xf16>) -> tensor<2x20x3x50xf16>
  %scores = attn.mask %dots add %b : tensor<2x20x3x50xf16>, tensor<20x1x50xf16>
  %weights = attn.softmax %scores sink %sink : tensor<2x20x3x50xf16>, tensor<20xf16>
  %out = attn.matmul %weights, %v grouped
      : (tensor<2x20x3x50xf16>, tensor<2x1x50x8xf16>) -> tensor<2x20x3x8xf16>
  return %out : tensor<2x20x3x8xf16>
}

// A mask that does not depend on the key.
func.func @hidden_rows(%q: tensor<2x20x8xf32>, %k: tensor<2x33x8xf32>, %v: tensor<2x33x8xf32>,
    %keep: tensor<2x20x1xi1>) -> tensor<2x20x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<2x20x8xf32>, tensor<2x33x8xf32>) -> tensor<2x20x33xf32>
  %scores = attn.mask %dots where %keep : tensor<2x20x33xf32>, tensor<2x20x1xi1>
  %weights = attn.softmax %scores : tensor<2x20x33xf32>
  %out = attn.matmul %weights, %v : (tensor<2x20x33xf32>, tensor<2x33x8xf32>) -> tensor<2x20x8xf32>
  return %out : tensor<2x20x8xf32>
}

// A strided slice of a larger mask.
func.func @sliced_mask(%q: tensor<20x8xf32>, %k: tensor<33x8xf32>, %v: tensor<33x8xf32>,
    %keep: tensor<2x64x70xi1>) -> tensor<20x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<20x8xf32>, tensor<33x8xf32>) -> tensor<20x33xf32>
  %c = tensor.extract_slice %keep[1,3,2][1,20,33][1,1,2] : tensor<2x64x70xi1> to tensor<20x33xi1>
  %scores = attn.mask %dots where %c : tensor<20x33xf32>, tensor<20x33xi1>
  %weights = attn.softmax %scores : tensor<20x33xf32>
  %out = attn.matmul %weights, %v : (tensor<20x33xf32>, tensor<33x8xf32>) -> tensor<20x8xf32>
  return %out : tensor<20x8xf32>
}

// A mask that depends on the score stays in the score region.
func.func @threshold(%q: tensor<20x8xf32>, %k: tensor<33x8xf32>, %v: tensor<33x8xf32>)
    -> tensor<20x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<20x8xf32>, tensor<33x8xf32>) -> tensor<20x33xf32>
  %z = arith.constant dense<4.0> : tensor<20x33xf32>
  %c = arith.cmpf ogt, %dots, %z : tensor<20x33xf32>
  %scores = attn.mask %dots where %c : tensor<20x33xf32>, tensor<20x33xi1>
  %weights = attn.softmax %scores : tensor<20x33xf32>
  %out = attn.matmul %weights, %v : (tensor<20x33xf32>, tensor<33x8xf32>) -> tensor<20x8xf32>
  return %out : tensor<20x8xf32>
}

// Buckets computed with a logarithm, which is -inf on the branch not taken.
func.func @log_buckets(%q: tensor<2x20x8xf32>, %k: tensor<2x133x8xf32>, %v: tensor<2x133x8xf32>,
    %table: tensor<2x32xf32>) -> tensor<2x20x8xf32> {
  %dots = attn.matmul %q, %k transpose_rhs
      : (tensor<2x20x8xf32>, tensor<2x133x8xf32>) -> tensor<2x20x133xf32>
  %b = tensor.generate {
  ^bb0(%h: index, %i: index, %j: index):
    %gap = arith.subi %i, %j : index
    %wide = arith.index_cast %gap : index to i64
    %distance = math.absi %wide : i64
    %real = arith.sitofp %distance : i64 to f32
    %log = math.log %real : f32
    %factor = arith.constant 4.1 : f32
    %stretched = arith.mulf %log, %factor : f32
    %far = arith.fptosi %stretched : f32 to i64
    %c8 = arith.constant 8 : i64
    %is_near = arith.cmpi slt, %distance, %c8 : i64
    %bucket = arith.select %is_near, %distance, %far : i64
    %column = arith.index_cast %bucket : i64 to index
    %x = tensor.extract %table[%h, %column] {attn.clamp} : tensor<2x32xf32>
    tensor.yield %x : f32
  } : tensor<2x20x133xf32>
  %scores = arith.addf %dots, %b : tensor<2x20x133xf32>
  %weights = attn.softmax %scores : tensor<2x20x133xf32>
  %out = attn.matmul %weights, %v
      : (tensor<2x20x133xf32>, tensor<2x133x8xf32>) -> tensor<2x20x8xf32>
  return %out : tensor<2x20x8xf32>
}

// K, V and the output are all transposed, and the softmax has a sink.
func.func @transposed(%q: tensor<2x3x20x8xf32>, %k: tensor<2x3x8x33xf32>, %v: tensor<2x3x8x33xf32>,
    %sink: tensor<3xf32>) -> tensor<20x2x3x8xf32> {
  %dots = attn.matmul %q, %k : (tensor<2x3x20x8xf32>, tensor<2x3x8x33xf32>) -> tensor<2x3x20x33xf32>
  %weights = attn.softmax %dots sink %sink : tensor<2x3x20x33xf32>, tensor<3xf32>
  %out = attn.matmul %weights, %v transpose_rhs
      : (tensor<2x3x20x33xf32>, tensor<2x3x8x33xf32>) -> tensor<2x3x20x8xf32>
  %empty = tensor.empty() : tensor<20x2x3x8xf32>
  %t = linalg.transpose ins(%out : tensor<2x3x20x8xf32>)
      outs(%empty : tensor<20x2x3x8xf32>) permutation = [2,0,1,3]
  return %t : tensor<20x2x3x8xf32>
}

// A cache of [pages, page size, heads, d], with page numbers out of range.
func.func @token_major_pages(%q: tensor<2x4x1x8xf32>, %c: tensor<7x5x2x8xf32>, %t: tensor<2x3xi32>)
    -> tensor<2x4x1x8xf32> {
  %empty = tensor.empty() : tensor<7x2x5x8xf32>
  %ct = linalg.transpose ins(%c : tensor<7x5x2x8xf32>)
      outs(%empty : tensor<7x2x5x8xf32>) permutation = [0,2,1,3]
  %k = attn.paged %ct, %t : (tensor<7x2x5x8xf32>, tensor<2x3xi32>) -> tensor<2x2x15x8xf32>
  %v = attn.paged %ct, %t : (tensor<7x2x5x8xf32>, tensor<2x3xi32>) -> tensor<2x2x15x8xf32>
  %dots = attn.matmul %q, %k transpose_rhs grouped
      : (tensor<2x4x1x8xf32>, tensor<2x2x15x8xf32>) -> tensor<2x4x1x15xf32>
  %weights = attn.softmax %dots : tensor<2x4x1x15xf32>
  %out = attn.matmul %weights, %v grouped
      : (tensor<2x4x1x15xf32>, tensor<2x2x15x8xf32>) -> tensor<2x4x1x8xf32>
  return %out : tensor<2x4x1x8xf32>
}

// One softmax feeds two products, which feed another attention.
func.func @shared_weights(%x: tensor<20x8xf32>) -> tensor<20x8xf32> {
  %dots = attn.matmul %x, %x transpose_rhs
      : (tensor<20x8xf32>, tensor<20x8xf32>) -> tensor<20x20xf32>
  %weights = attn.softmax %dots : tensor<20x20xf32>
  %y = attn.matmul %weights, %x : (tensor<20x20xf32>, tensor<20x8xf32>) -> tensor<20x8xf32>
  %y2 = attn.matmul %weights, %y : (tensor<20x20xf32>, tensor<20x8xf32>) -> tensor<20x8xf32>
  %d2 = attn.matmul %y, %y2 transpose_rhs
      : (tensor<20x8xf32>, tensor<20x8xf32>) -> tensor<20x20xf32>
  %p2 = attn.softmax %d2 : tensor<20x20xf32>
  %z = attn.matmul %p2, %y : (tensor<20x20xf32>, tensor<20x8xf32>) -> tensor<20x8xf32>
  return %z : tensor<20x8xf32>
}
