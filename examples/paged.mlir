// A paged KV cache. The caches are [pages, heads, page size, d], `pages` lists
// each sequence's pages, and sequence b has `lengths[b]` tokens, of which the
// queries are the last.
!heads = tensor<?x?x?x64xf32>
!scores = tensor<?x?x?x?xf32>

func.func @paged(%q: !heads, %k_cache: !heads, %v_cache: !heads,
    %pages: tensor<?x?xi32>, %lengths: tensor<?xi32>) -> !heads {
  %k = attn.paged %k_cache, %pages : (!heads, tensor<?x?xi32>) -> !heads
  %v = attn.paged %v_cache, %pages : (!heads, tensor<?x?xi32>) -> !heads

  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %batch = tensor.dim %q, %c0 : !heads
  %queries = tensor.dim %q, %c2 : !heads
  %keys = tensor.dim %k, %c2 : !heads
  %past = tensor.generate %batch, %queries, %keys {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    // Query i is token length − queries + i.
    %ahead = arith.subi %j, %i : index
    %needed = arith.addi %ahead, %queries : index
    %tokens = tensor.extract %lengths[%b] : tensor<?xi32>
    %length = arith.index_cast %tokens : i32 to index
    %keep = arith.cmpi sle, %needed, %length : index
    tensor.yield %keep : i1
  } : tensor<?x1x?x?xi1>

  %dots = attn.matmul %q, %k transpose_rhs grouped
      : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by 0.125 : !scores
  %masked = attn.mask %scaled where %past : !scores, tensor<?x1x?x?xi1>
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v grouped : (!scores, !heads) -> !heads
  return %out : !heads
}
