// Each edge adds its own row, times that of its source, to that of its target.
func.func @send(%nodes: tensor<?x4xf32>, %edges: tensor<?x4xf32>, %sources: tensor<?xi64>,
                %targets: tensor<?xi64>) -> tensor<?x4xf32> {
  %copy = linalg.copy ins(%nodes : tensor<?x4xf32>) outs(%nodes : tensor<?x4xf32>) -> tensor<?x4xf32>
  %sums = linalg.generic {
      indexing_maps = [affine_map<(n, c, e) -> (e, c)>, affine_map<(n, c, e) -> (e)>,
                       affine_map<(n, c, e) -> (e)>, affine_map<(n, c, e) -> (n, c)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%edges, %sources, %targets : tensor<?x4xf32>, tensor<?xi64>, tensor<?xi64>)
      outs(%copy : tensor<?x4xf32>) {
  ^bb0(%edge: f32, %source: i64, %target: i64, %sum: f32):
    %n = linalg.index 0 : index
    %c = linalg.index 1 : index
    %from = arith.index_cast %source : i64 to index
    %to = arith.index_cast %target : i64 to index
    %node = tensor.extract %nodes[%from, %c] : tensor<?x4xf32>
    %message = arith.mulf %edge, %node : f32
    %more = arith.addf %sum, %message : f32
    %isTarget = arith.cmpi eq, %to, %n : index
    %next = arith.select %isTarget, %more, %sum : f32
    linalg.yield %next : f32
  } -> tensor<?x4xf32>
  return %sums : tensor<?x4xf32>
}
