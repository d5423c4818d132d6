// Written by export.py.
#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>
#map2 = affine_map<(d0, d1, d2, d3) -> ()>
#map3 = affine_map<(d0, d1, d2, d3) -> (d0, 0, 0, d3)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map5 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main(%arg0: tensor<?x?x4x8xf32>, %arg1: tensor<?x?x2x8xf32>, %arg2: tensor<?x?x2x8xf32>, %arg3: tensor<?x?xi1>) -> tensor<?x?x4x8xf32> {
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c4 = arith.constant 4 : index
    %c8_i64 = arith.constant 8 : i64
    %c4_i64 = arith.constant 4 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<-1.000000e+09> : tensor<f32>
    %cst_2 = arith.constant dense<0.000000e+00> : tensor<f32>
    %cst_3 = arith.constant 0.35355339059327379 : f64
    %dim = tensor.dim %arg3, %c0 : tensor<?x?xi1>
    %0 = arith.index_cast %dim : index to i64
    %dim_4 = tensor.dim %arg3, %c1 : tensor<?x?xi1>
    %1 = arith.index_cast %dim_4 : index to i64
    %dim_5 = tensor.dim %arg0, %c0 : tensor<?x?x4x8xf32>
    %dim_6 = tensor.dim %arg0, %c1 : tensor<?x?x4x8xf32>
    %2 = tensor.empty(%dim_5, %dim_6) : tensor<?x4x?x8xf32>
    %transposed = linalg.transpose ins(%arg0 : tensor<?x?x4x8xf32>) outs(%2 : tensor<?x4x?x8xf32>) permutation = [0, 2, 1, 3] 
    %3 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%transposed : tensor<?x4x?x8xf32>) outs(%2 : tensor<?x4x?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %61 = arith.truncf %cst_3 : f64 to f32
      %62 = arith.mulf %in, %61 : f32
      linalg.yield %62 : f32
    } -> tensor<?x4x?x8xf32>
    %dim_7 = tensor.dim %arg1, %c0 : tensor<?x?x2x8xf32>
    %dim_8 = tensor.dim %arg1, %c1 : tensor<?x?x2x8xf32>
    %4 = tensor.empty(%dim_7, %dim_8) : tensor<?x2x?x8xf32>
    %transposed_9 = linalg.transpose ins(%arg1 : tensor<?x?x2x8xf32>) outs(%4 : tensor<?x2x?x8xf32>) permutation = [0, 2, 1, 3] 
    %expanded = tensor.expand_shape %transposed_9 [[0], [1], [2, 3], [4]] output_shape [%dim_7, 2, 1, %dim_8, 8] : tensor<?x2x?x8xf32> into tensor<?x2x1x?x8xf32>
    %5 = arith.cmpi sge, %0, %c0_i64 : i64
    cf.assert %5, "unimplemented: dynamic negative broadcast sizes"
    %6 = arith.cmpi sge, %1, %c0_i64 : i64
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %7 = tensor.empty(%dim, %dim_4) : tensor<?x2x2x?x8xf32>
    %8 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} outs(%7 : tensor<?x2x2x?x8xf32>) {
    ^bb0(%out: f32):
      %61 = linalg.index 0 : index
      %62 = linalg.index 1 : index
      %63 = linalg.index 3 : index
      %64 = linalg.index 4 : index
      %65 = arith.cmpi eq, %dim_7, %c1 : index
      %66 = arith.select %65, %c0, %61 : index
      %67 = arith.cmpi eq, %dim_8, %c1 : index
      %68 = arith.select %67, %c0, %63 : index
      %extracted = tensor.extract %expanded[%66, %62, %c0, %68, %64] : tensor<?x2x1x?x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x2x?x8xf32>
    %9 = arith.cmpi slt, %0, %c0_i64 : i64
    %10 = arith.select %9, %c1_i64, %0 : i64
    %11 = arith.extui %9 : i1 to i64
    %12 = arith.muli %10, %c4_i64 : i64
    %13 = arith.muli %12, %1 : i64
    %14 = arith.addi %11, %c1_i64 : i64
    %15 = arith.cmpi slt, %1, %c0_i64 : i64
    %16 = arith.select %15, %12, %13 : i64
    %17 = arith.select %15, %14, %11 : i64
    %18 = arith.muli %16, %c8_i64 : i64
    %19 = arith.cmpi sle, %17, %c1_i64 : i64
    cf.assert %19, "must have at most one inferred (negative) dimension"
    %20 = arith.muli %0, %c4_i64 : i64
    %21 = arith.muli %20, %1 : i64
    %22 = arith.muli %21, %c8_i64 : i64
    %23 = arith.divsi %22, %18 : i64
    %24 = arith.select %9, %23, %0 : i64
    %25 = arith.select %15, %23, %1 : i64
    %from_elements = tensor.from_elements %24, %c4_i64, %25, %c8_i64 : tensor<4xi64>
    %reshape = tensor.reshape %8(%from_elements) : (tensor<?x2x2x?x8xf32>, tensor<4xi64>) -> tensor<?x4x?x8xf32>
    %26 = arith.index_cast %24 : i64 to index
    %27 = arith.index_cast %25 : i64 to index
    %28 = tensor.empty(%26, %27) : tensor<?x4x8x?xf32>
    %transposed_10 = linalg.transpose ins(%reshape : tensor<?x4x?x8xf32>) outs(%28 : tensor<?x4x8x?xf32>) permutation = [0, 1, 3, 2] 
    %29 = arith.maxui %dim_5, %26 : index
    %collapsed = tensor.collapse_shape %3 [[0, 1], [2], [3]] : tensor<?x4x?x8xf32> into tensor<?x?x8xf32>
    %collapsed_11 = tensor.collapse_shape %transposed_10 [[0, 1], [2], [3]] : tensor<?x4x8x?xf32> into tensor<?x8x?xf32>
    %30 = arith.muli %29, %c4 : index
    %31 = tensor.empty(%30, %dim_6, %27) : tensor<?x?x?xf32>
    %32 = linalg.fill ins(%cst : f32) outs(%31 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %33 = linalg.batch_matmul ins(%collapsed, %collapsed_11 : tensor<?x?x8xf32>, tensor<?x8x?xf32>) outs(%32 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %34 = arith.divsi %30, %c4 : index
    %expanded_12 = tensor.expand_shape %33 [[0, 1], [2], [3]] output_shape [%34, 4, %dim_6, %27] : tensor<?x?x?xf32> into tensor<?x4x?x?xf32>
    %expanded_13 = tensor.expand_shape %arg3 [[0], [1, 2, 3]] output_shape [%dim, 1, 1, %dim_4] : tensor<?x?xi1> into tensor<?x1x1x?xi1>
    %35 = tensor.empty(%dim, %dim_4) : tensor<?x1x1x?xf32>
    %36 = linalg.generic {indexing_maps = [#map, #map2, #map2, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_13, %cst_2, %cst_1 : tensor<?x1x1x?xi1>, tensor<f32>, tensor<f32>) outs(%35 : tensor<?x1x1x?xf32>) {
    ^bb0(%in: i1, %in_24: f32, %in_25: f32, %out: f32):
      %61 = arith.select %in, %in_24, %in_25 : f32
      linalg.yield %61 : f32
    } -> tensor<?x1x1x?xf32>
    %37 = arith.cmpi eq, %34, %dim : index
    cf.assert %37, "mismatched size for broadcast"
    %38 = arith.cmpi eq, %27, %dim_4 : index
    cf.assert %38, "mismatched size for broadcast"
    %39 = tensor.empty(%34, %dim_6, %27) : tensor<?x4x?x?xf32>
    %40 = linalg.generic {indexing_maps = [#map, #map3, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_12, %36 : tensor<?x4x?x?xf32>, tensor<?x1x1x?xf32>) outs(%39 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %in_24: f32, %out: f32):
      %61 = arith.addf %in, %in_24 : f32
      linalg.yield %61 : f32
    } -> tensor<?x4x?x?xf32>
    %41 = tensor.empty(%34, %dim_6) : tensor<?x4x?xi64>
    %42 = linalg.fill ins(%c0_i64 : i64) outs(%41 : tensor<?x4x?xi64>) -> tensor<?x4x?xi64>
    %43 = tensor.empty(%34, %dim_6) : tensor<?x4x?xf32>
    %44 = linalg.fill ins(%cst_0 : f32) outs(%43 : tensor<?x4x?xf32>) -> tensor<?x4x?xf32>
    %45:2 = linalg.generic {indexing_maps = [#map, #map4, #map4], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%40 : tensor<?x4x?x?xf32>) outs(%44, %42 : tensor<?x4x?xf32>, tensor<?x4x?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_24: i64):
      %61 = linalg.index 3 : index
      %62 = arith.index_cast %61 : index to i64
      %63 = arith.maximumf %in, %out : f32
      %64 = arith.cmpf ogt, %in, %out : f32
      %65 = arith.select %64, %62, %out_24 : i64
      linalg.yield %63, %65 : f32, i64
    } -> (tensor<?x4x?xf32>, tensor<?x4x?xi64>)
    %expanded_14 = tensor.expand_shape %45#0 [[0], [1], [2, 3]] output_shape [%34, 4, %dim_6, 1] : tensor<?x4x?xf32> into tensor<?x4x?x1xf32>
    %46 = linalg.generic {indexing_maps = [#map, #map5, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%40, %expanded_14 : tensor<?x4x?x?xf32>, tensor<?x4x?x1xf32>) outs(%39 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %in_24: f32, %out: f32):
      %61 = arith.subf %in, %in_24 : f32
      linalg.yield %61 : f32
    } -> tensor<?x4x?x?xf32>
    %47 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%46 : tensor<?x4x?x?xf32>) outs(%39 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %61 = math.exp %in : f32
      linalg.yield %61 : f32
    } -> tensor<?x4x?x?xf32>
    %48 = tensor.empty(%34, %dim_6) : tensor<?x4x?x1xf32>
    %49 = linalg.fill ins(%cst : f32) outs(%48 : tensor<?x4x?x1xf32>) -> tensor<?x4x?x1xf32>
    %50 = linalg.generic {indexing_maps = [#map, #map5], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%47 : tensor<?x4x?x?xf32>) outs(%49 : tensor<?x4x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %61 = arith.addf %in, %out : f32
      linalg.yield %61 : f32
    } -> tensor<?x4x?x1xf32>
    %51 = linalg.generic {indexing_maps = [#map, #map5, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%47, %50 : tensor<?x4x?x?xf32>, tensor<?x4x?x1xf32>) outs(%39 : tensor<?x4x?x?xf32>) {
    ^bb0(%in: f32, %in_24: f32, %out: f32):
      %61 = arith.divf %in, %in_24 : f32
      linalg.yield %61 : f32
    } -> tensor<?x4x?x?xf32>
    %dim_15 = tensor.dim %arg2, %c0 : tensor<?x?x2x8xf32>
    %dim_16 = tensor.dim %arg2, %c1 : tensor<?x?x2x8xf32>
    %52 = tensor.empty(%dim_15, %dim_16) : tensor<?x2x?x8xf32>
    %transposed_17 = linalg.transpose ins(%arg2 : tensor<?x?x2x8xf32>) outs(%52 : tensor<?x2x?x8xf32>) permutation = [0, 2, 1, 3] 
    %expanded_18 = tensor.expand_shape %transposed_17 [[0], [1], [2, 3], [4]] output_shape [%dim_15, 2, 1, %dim_16, 8] : tensor<?x2x?x8xf32> into tensor<?x2x1x?x8xf32>
    cf.assert %5, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %53 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} outs(%7 : tensor<?x2x2x?x8xf32>) {
    ^bb0(%out: f32):
      %61 = linalg.index 0 : index
      %62 = linalg.index 1 : index
      %63 = linalg.index 3 : index
      %64 = linalg.index 4 : index
      %65 = arith.cmpi eq, %dim_15, %c1 : index
      %66 = arith.select %65, %c0, %61 : index
      %67 = arith.cmpi eq, %dim_16, %c1 : index
      %68 = arith.select %67, %c0, %63 : index
      %extracted = tensor.extract %expanded_18[%66, %62, %c0, %68, %64] : tensor<?x2x1x?x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x2x?x8xf32>
    cf.assert %19, "must have at most one inferred (negative) dimension"
    %reshape_19 = tensor.reshape %53(%from_elements) : (tensor<?x2x2x?x8xf32>, tensor<4xi64>) -> tensor<?x4x?x8xf32>
    %54 = arith.maxui %34, %26 : index
    %collapsed_20 = tensor.collapse_shape %51 [[0, 1], [2], [3]] : tensor<?x4x?x?xf32> into tensor<?x?x?xf32>
    %collapsed_21 = tensor.collapse_shape %reshape_19 [[0, 1], [2], [3]] : tensor<?x4x?x8xf32> into tensor<?x?x8xf32>
    %55 = arith.muli %54, %c4 : index
    %56 = tensor.empty(%55, %dim_6) : tensor<?x?x8xf32>
    %57 = linalg.fill ins(%cst : f32) outs(%56 : tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %58 = linalg.batch_matmul ins(%collapsed_20, %collapsed_21 : tensor<?x?x?xf32>, tensor<?x?x8xf32>) outs(%57 : tensor<?x?x8xf32>) -> tensor<?x?x8xf32>
    %59 = arith.divsi %55, %c4 : index
    %expanded_22 = tensor.expand_shape %58 [[0, 1], [2], [3]] output_shape [%59, 4, %dim_6, 8] : tensor<?x?x8xf32> into tensor<?x4x?x8xf32>
    %60 = tensor.empty(%59, %dim_6) : tensor<?x?x4x8xf32>
    %transposed_23 = linalg.transpose ins(%expanded_22 : tensor<?x4x?x8xf32>) outs(%60 : tensor<?x?x4x8xf32>) permutation = [0, 2, 1, 3] 
    return %transposed_23 : tensor<?x?x4x8xf32>
  }
}
