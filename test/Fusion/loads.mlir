// RUN: attn-opt --attn-fuse --canonicalize --split-input-file %s | FileCheck %s

// Bytes with a scale for each token. No tensor of floats is left for K or V.
// CHECK-LABEL: @bytes
// CHECK-NOT: linalg.generic
// CHECK: attn.placeholder
// CHECK: attn.attention
// CHECK: load_key {
// CHECK: attn.read {{.*}} !attn.table<3, i8>
// CHECK: load_value {
!x = tensor<2x?x64xf32>
!bytes = tensor<2x?x64xi8>
!scales = tensor<2x?xf32>
!s = tensor<2x?x?xf32>
func.func @bytes(%q: !x, %k: !bytes, %v: !bytes, %scales: !scales) -> !x {
  %numbers = arith.sitofp %k : !bytes to !x
  %spread = linalg.broadcast ins(%scales : !scales) outs(%numbers : !x) dimensions = [2]
  %keys = arith.mulf %numbers, %spread : !x
  %values = arith.sitofp %v : !bytes to !x
  %dots = attn.matmul %q, %keys transpose_rhs : (!x, !x) -> !s
  %weights = attn.softmax %dots : !s
  %out = attn.matmul %weights, %values : (!s, !x) -> !x
  return %out : !x
}

// -----

// A cache that is dequantised before it is paged: both become gathers.
// CHECK-LABEL: @pages
// CHECK-NOT: attn.paged
// CHECK: attn.attention
// CHECK-NOT: pages(
// CHECK: load_key {
// CHECK: attn.read {{.*}} !attn.table<2, i32>
// CHECK: attn.read {{.*}} !attn.table<4, i8>
// CHECK: load_value {
// CHECK: attn.read {{.*}} !attn.table<2, i32>
// CHECK: attn.read {{.*}} !attn.table<4, f32>
!x = tensor<?x2x?x64xf32>
!cache = tensor<?x2x16x64xf32>
!bytes = tensor<?x2x16x64xi8>
!table = tensor<?x?xi32>
!s = tensor<?x2x?x?xf32>
func.func @pages(%q: !x, %k: !bytes, %v: !cache, %table: !table) -> !x {
  %wide = arith.sitofp %k : !bytes to !cache
  %keys = attn.paged %wide, %table : (!cache, !table) -> !x
  %values = attn.paged %v, %table : (!cache, !table) -> !x
  %dots = attn.matmul %q, %keys transpose_rhs : (!x, !x) -> !s
  %weights = attn.softmax %dots : !s
  %out = attn.matmul %weights, %values : (!s, !x) -> !x
  return %out : !x
}

// -----

// Latent attention over one cache, which stays a plain operand.
// CHECK-LABEL: @latent
// CHECK: attn.attention {{.*}} {value_in_key}
// CHECK-NOT: load_key
!q = tensor<16x576xf32>
!cache = tensor<1024x576xf32>
!v = tensor<1024x512xf32>
!s = tensor<16x1024xf32>
func.func @latent(%q: !q, %cache: !cache) -> tensor<16x512xf32> {
  %v = tensor.extract_slice %cache[0, 0] [1024, 512] [1, 1] : !cache to !v
  %dots = attn.matmul %q, %cache transpose_rhs : (!q, !cache) -> !s
  %weights = attn.softmax %dots : !s
  %out = attn.matmul %weights, %v : (!s, !v) -> tensor<16x512xf32>
  return %out : tensor<16x512xf32>
}

// CHECK-LABEL: @last_columns
// CHECK-NOT: value_in_key
func.func @last_columns(%q: !q, %cache: !cache) -> tensor<16x512xf32> {
  %v = tensor.extract_slice %cache[0, 64] [1024, 512] [1, 1] : !cache to !v
  %dots = attn.matmul %q, %cache transpose_rhs : (!q, !cache) -> !s
  %weights = attn.softmax %dots : !s
  %out = attn.matmul %weights, %v : (!s, !v) -> tensor<16x512xf32>
  return %out : tensor<16x512xf32>
}

// -----

// The same over two caches, which are not joined in memory.
// CHECK-LABEL: @two_caches
// CHECK-NOT: tensor<?x576xf32> into
// CHECK: attn.attention {{.*}} {value_in_key}
// CHECK: load_key {
// CHECK: arith.select
!c = tensor<?x512xf32>
!r = tensor<?x64xf32>
!s = tensor<?x?xf32>
func.func @two_caches(%q: !c, %q_rope: !r, %latent: !c, %rope: !r) -> !c {
  %content = attn.matmul %q, %latent transpose_rhs : (!c, !c) -> !s
  %position = attn.matmul %q_rope, %rope transpose_rhs : (!r, !r) -> !s
  %dots = arith.addf %content, %position : !s
  %weights = attn.softmax %dots : !s
  %out = attn.matmul %weights, %latent : (!s, !c) -> !c
  return %out : !c
}

// -----

// What has been quantised in the same graph is read as it was stored, and a
// product's weights are operands like any other.
// CHECK-LABEL: @weights
// CHECK: %[[BYTES:.*]] = arith.fptosi
// CHECK: attn.product {{.*}} captures(%[[BYTES]] :
// CHECK: } loads {
// CHECK: arith.sitofp
!x = tensor<?x64xf32>
!w = tensor<64x64xf32>
func.func @weights(%x: !x, %w: !w) -> !x {
  %bytes = arith.fptosi %w : !w to tensor<64x64xi8>
  %wide = arith.sitofp %bytes : tensor<64x64xi8> to !w
  %y = attn.matmul %x, %wide transpose_rhs : (!x, !w) -> !x
  return %y : !x
}

// Computing it would read as much, for each tile of queries anew.
// CHECK-LABEL: @as_wide
// CHECK-NOT: attn.placeholder
func.func @as_wide(%x: !x, %w: !w) -> !x {
  %squares = arith.mulf %w, %w : !w
  %y = attn.matmul %x, %squares transpose_rhs : (!x, !w) -> !x
  return %y : !x
}
