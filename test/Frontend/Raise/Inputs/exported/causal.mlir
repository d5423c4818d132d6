// Written by export.py.
#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> ()>
#map2 = affine_map<(d0) -> (d0)>
#map3 = affine_map<(d0, d1) -> (d1)>
#map4 = affine_map<(d0, d1) -> (d0, 0)>
#map5 = affine_map<(d0, d1) -> (d0, d1)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map7 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map8 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main_graph(%arg0: tensor<?x4x?x8xf32>, %arg1: tensor<?x4x?x8xf32>, %arg2: tensor<?x4x?x8xf32>) -> tensor<?x4x?x8xf32> {
    %c0_i64 = arith.constant 0 : i64
    %c0 = arith.constant 0 : index
    %c4 = arith.constant 4 : index
    %c2 = arith.constant 2 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<0xFF800000> : tensor<f32>
    %cst_2 = arith.constant dense<2.82842708> : tensor<f32>
    %dim = tensor.dim %arg0, %c2 : tensor<?x4x?x8xf32>
    %dim_3 = tensor.dim %arg2, %c2 : tensor<?x4x?x8xf32>
    %dim_4 = tensor.dim %arg1, %c0 : tensor<?x4x?x8xf32>
    %dim_5 = tensor.dim %arg1, %c2 : tensor<?x4x?x8xf32>
    %0 = tensor.empty(%dim_4, %dim_5) : tensor<?x4x8x?xf32>
    %transposed = linalg.transpose ins(%arg1 : tensor<?x4x?x8xf32>) outs(%0 : tensor<?x4x8x?xf32>) permutation = [0, 1, 3, 2] 
    %dim_6 = tensor.dim %arg0, %c0 : tensor<?x4x?x8xf32>
    %1 = arith.maxui %dim_6, %dim_4 : index
    %collapsed = tensor.collapse_shape %arg0 [[0, 1], [2], [3]] : tensor<?x4x?x8xf32> into tensor<?x?x8xf32>
    %collapsed_7 = tensor.collapse_shape %transposed [[0, 1], [2], [3]] : tensor<?x4x8x?xf32> into tensor<?x8x?xf32>
    %2 = arith.muli %1, %c4 : index
    %3 = tensor.empty(%2, %dim, %dim_5) : tensor<?x?x?xf32>
    %4 = linalg.fill ins(%cst : f32) outs(%3 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %5 = linalg.batch_matmul ins(%collapsed, %collapsed_7 : tensor<?x?x8xf32>, tensor<?x8x?xf32>) outs(%4 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %6 = arith.divsi %2, %c4 : index
    %expanded = tensor.expand_shape %5 [[0, 1], [2], [3]] output_shape [%6, 4, %dim, %dim_5] : tensor<?x?x?xf32> into tensor<?x4x?x?xf32>
    %7 = tensor.empty(%6, %dim, %dim_5) : tensor<?x4x?x?xf32>
    %8 = linalg.generic {indexing_maps = [#map, #map1, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %cst_2 : tensor<?x4x?x?xf32>, tensor<f32>) outs(%7 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %35 = arith.divf %in, %in_14 : f32
      linalg.yield %35 : f32
    } -> tensor<?x4x?x?xf32>
    %9 = tensor.empty(%dim_3) : tensor<?xi64>
    %10 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%9 : tensor<?xi64>) {
    ^bb0(%out: i64):
      %35 = linalg.index 0 : index
      %36 = arith.index_cast %35 : index to i64
      linalg.yield %36 : i64
    } -> tensor<?xi64>
    %11 = tensor.empty(%dim) : tensor<?xi64>
    %12 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%11 : tensor<?xi64>) {
    ^bb0(%out: i64):
      %35 = linalg.index 0 : index
      %36 = arith.index_cast %35 : index to i64
      linalg.yield %36 : i64
    } -> tensor<?xi64>
    %expanded_8 = tensor.expand_shape %12 [[0, 1]] output_shape [%dim, 1] : tensor<?xi64> into tensor<?x1xi64>
    %13 = tensor.empty(%dim, %dim_3) : tensor<?x?xi1>
    %14 = linalg.generic {indexing_maps = [#map3, #map4, #map5], iterator_types = ["parallel", "parallel"]} ins(%10, %expanded_8 : tensor<?xi64>, tensor<?x1xi64>) outs(%13 : tensor<?x?xi1>) {
    ^bb0(%in: i64, %in_14: i64, %out: i1):
      %35 = arith.cmpi sgt, %in, %in_14 : i64
      linalg.yield %35 : i1
    } -> tensor<?x?xi1>
    %15 = arith.cmpi eq, %dim_3, %dim_5 : index
    cf.assert %15, "mismatched size for broadcast"
    %16 = tensor.empty(%6, %dim, %dim_3) : tensor<?x4x?x?xf32>
    %17 = linalg.generic {indexing_maps = [#map6, #map1, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14, %cst_1, %8 : tensor<?x?xi1>, tensor<f32>, tensor<?x4x?x?xf32>) outs(%16 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: i1, %in_14: f32, %in_15: f32, %out: f32):
      %35 = arith.select %in, %in_14, %in_15 : f32
      linalg.yield %35 : f32
    } -> tensor<?x4x?x?xf32>
    %18 = tensor.empty(%6, %dim) : tensor<?x4x?xi64>
    %19 = linalg.fill ins(%c0_i64 : i64) outs(%18 : tensor<?x4x?xi64>) -> tensor<?x4x?xi64>
    %20 = tensor.empty(%6, %dim) : tensor<?x4x?xf32>
    %21 = linalg.fill ins(%cst_0 : f32) outs(%20 : tensor<?x4x?xf32>) -> tensor<?x4x?xf32>
    %22:2 = linalg.generic {indexing_maps = [#map, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%17 : tensor<?x4x?x?xf32>) outs(%21, %19 : tensor<?x4x?xf32>, tensor<?x4x?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_14: i64):
      %35 = linalg.index 3 : index
      %36 = arith.index_cast %35 : index to i64
      %37 = arith.maximumf %in, %out : f32
      %38 = arith.cmpf ogt, %in, %out : f32
      %39 = arith.select %38, %36, %out_14 : i64
      linalg.yield %37, %39 : f32, i64
    } -> (tensor<?x4x?xf32>, tensor<?x4x?xi64>)
    %expanded_9 = tensor.expand_shape %22#0 [[0], [1], [2, 3]] output_shape [%6, 4, %dim, 1] : tensor<?x4x?xf32> into tensor<?x4x?x1xf32>
    %23 = linalg.generic {indexing_maps = [#map, #map8, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %expanded_9 : tensor<?x4x?x?xf32>, tensor<?x4x?x1xf32>) outs(%16 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %35 = arith.subf %in, %in_14 : f32
      linalg.yield %35 : f32
    } -> tensor<?x4x?x?xf32>
    %24 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%23 : tensor<?x4x?x?xf32>) outs(%16 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = math.exp %in : f32
      linalg.yield %35 : f32
    } -> tensor<?x4x?x?xf32>
    %25 = tensor.empty(%6, %dim) : tensor<?x4x?x1xf32>
    %26 = linalg.fill ins(%cst : f32) outs(%25 : tensor<?x4x?x1xf32>) -> tensor<?x4x?x1xf32>
    %27 = linalg.generic {indexing_maps = [#map, #map8], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%24 : tensor<?x4x?x?xf32>) outs(%26 : tensor<?x4x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = arith.addf %in, %out : f32
      linalg.yield %35 : f32
    } -> tensor<?x4x?x1xf32>
    %28 = linalg.generic {indexing_maps = [#map, #map8, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24, %27 : tensor<?x4x?x?xf32>, tensor<?x4x?x1xf32>) outs(%16 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %in_14: f32, %out: f32):
      %35 = arith.divf %in, %in_14 : f32
      linalg.yield %35 : f32
    } -> tensor<?x4x?x?xf32>
    %dim_10 = tensor.dim %arg2, %c0 : tensor<?x4x?x8xf32>
    %29 = arith.maxui %6, %dim_10 : index
    %collapsed_11 = tensor.collapse_shape %28 [[0, 1], [2], [3]] : tensor<?x4x?x?xf32> into tensor<?x?x?xf32>
    %collapsed_12 = tensor.collapse_shape %arg2 [[0, 1], [2], [3]] : tensor<?x4x?x8xf32> into tensor<?x?x8xf32>
    %30 = arith.muli %29, %c4 : index
    %31 = tensor.empty(%30, %dim) : tensor<?x?x8xf32>
    %32 = linalg.fill ins(%cst : f32) outs(%31 : tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %33 = linalg.batch_matmul ins(%collapsed_11, %collapsed_12 : tensor<?x?x?xf32>, tensor<?x?x8xf32>) outs(%32 : tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %34 = arith.divsi %30, %c4 : index
    %expanded_13 = tensor.expand_shape %33 [[0, 1], [2], [3]] output_shape [%34, 4, %dim, 8] : tensor<?x?x8xf32> into tensor<?x4x?x8xf32>
    return %expanded_13 : tensor<?x4x?x8xf32>
  }
}
