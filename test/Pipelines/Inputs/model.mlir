// A program that makes its own data, runs a layer with a cache and a retention,
// and prints their results.
!x = tensor<40x16xf32>
!heads = tensor<2x40x8xf32>
!scores = tensor<2x40x40xf32>

func.func private @printMemrefF32(tensor<*xf32>)

func.func @main() {
  %x = tensor.generate {
  ^bb0(%i: index, %j: index):
    %product = arith.muli %i, %j : index
    %sum = arith.addi %product, %j : index
    %integer = arith.index_cast %sum : index to i32
    %real = arith.sitofp %integer : i32 to f32
    %wave = math.cos %real : f32
    tensor.yield %wave : f32
  } : !x
  %w = tensor.extract_slice %x[7, 0] [16, 16] [1, 1] : !x to tensor<16x16xf32>
  %zero = arith.constant 0 : index
  %gamma = arith.constant 0.5 : f32

  %projected = attn.linear %x, %w : (!x, tensor<16x16xf32>) -> !x
  %split = attn.split_heads %projected into 2 : !x -> !heads
  %q = attn.rope %split half_split : !heads
  %rows = attn.split_heads %x into 2 : !x -> !heads
  %cache = arith.constant dense<0.0> : !heads
  %k = attn.append %rows to %cache at(%zero : index) : !heads, !heads
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %masked = attn.mask %dots causal top_left : !scores
  %weights = attn.softmax %masked : !scores
  %attended = attn.matmul %weights, %k : (!scores, !heads) -> !heads

  %again = attn.matmul %attended, %k transpose_rhs : (!heads, !heads) -> !scores
  %decayed = attn.decay %again by %gamma causal top_left : !scores, f32
  %retained = attn.matmul %decayed, %k : (!scores, !heads) -> !heads
  %normed = attn.group_norm %retained axes [2] : !heads

  %out = tensor.cast %normed : !heads to tensor<*xf32>
  call @printMemrefF32(%out) : (tensor<*xf32>) -> ()
  return
}
