// (a + b) · factor, through a temporary and so in two parallel loops.
!matrix = tensor<?x4xf32>

func.func @scaled_sum(%a: !matrix, %b: !matrix, %factor: f32) -> (!matrix {attn.name = "sum"}) {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %a, %c0 : !matrix
  %b_rows = tensor.dim %b, %c0 : !matrix
  %same = arith.cmpi eq, %rows, %b_rows : index
  attn.require %same, "a has {} rows but b has {}"(%rows, %b_rows)

  %transposed = tensor.empty(%rows) : tensor<4x?xf32>
  %sum = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>,
                       affine_map<(i, j) -> (j, i)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%a, %b : !matrix, !matrix) outs(%transposed : tensor<4x?xf32>) {
  ^bb0(%x: f32, %y: f32, %unused: f32):
    %z = arith.addf %x, %y : f32
    linalg.yield %z : f32
  } -> tensor<4x?xf32>

  // A computed index keeps the two loops from fusing.
  %last = arith.constant 3 : index
  %empty = tensor.empty(%rows) : !matrix
  %scaled = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      outs(%empty : !matrix) {
  ^bb0(%unused: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %column = arith.minsi %j, %last : index
    %x = tensor.extract %sum[%column, %i] : tensor<4x?xf32>
    %z = arith.mulf %x, %factor : f32
    linalg.yield %z : f32
  } -> !matrix
  return %scaled : !matrix
}
