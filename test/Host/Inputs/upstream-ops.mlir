// Graphs of upstream ops alone. upstream-ops.py says what each must give.
!matrix = tensor<?x?xf32>
!row = tensor<?xf32>
#each = {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
         iterator_types = ["parallel"]}

func.func @matmul(%a: tensor<?x?xf64>, %b: tensor<?x?xf64>, %c: tensor<?x?xf64>) -> tensor<?x?xf64> {
  %sum = linalg.matmul ins(%a, %b : tensor<?x?xf64>, tensor<?x?xf64>)
                       outs(%c : tensor<?x?xf64>) -> tensor<?x?xf64>
  return %sum : tensor<?x?xf64>
}

func.func @total(%x: !matrix) -> (tensor<f32>, f32) {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %total = linalg.reduce { arith.addf } ins(%x : !matrix) outs(%zero : tensor<f32>) dimensions = [0, 1]
  %value = tensor.extract %total[] : tensor<f32>
  %twice = arith.addf %value, %value : f32
  return %total, %twice : tensor<f32>, f32
}

func.func @softmax(%x: tensor<3x5xf32>) -> tensor<3x5xf32> {
  %empty = tensor.empty() : tensor<3x5xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<3x5xf32>) outs(%empty : tensor<3x5xf32>) -> tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}

func.func @unchanged(%x: !matrix, %flag: i1, %count: index)
    -> (!matrix, !matrix, i1, index, tensor<3xi16>, tensor<3xi1>, tensor<2xi1>) {
  %numbers = arith.constant dense<[1, -2, 3]> : tensor<3xi16>
  %flags = arith.constant dense<[true, false, true]> : tensor<3xi1>
  %true = arith.constant true
  %pair = tensor.from_elements %flag, %true : tensor<2xi1>
  return %x, %x, %flag, %count, %numbers, %flags, %pair
      : !matrix, !matrix, i1, index, tensor<3xi16>, tensor<3xi1>, tensor<2xi1>
}

func.func @coordinates(%rows: index, %columns: index) -> tensor<?x?xi1> {
  %below = tensor.generate %rows, %columns {
  ^bb0(%row: index, %column: index):
    %is_below = arith.cmpi slt, %column, %row : index
    tensor.yield %is_below : i1
  } : tensor<?x?xi1>
  return %below : tensor<?x?xi1>
}

func.func @slice(%x: !row, %offset: index, %size: index) -> !row {
  %y = tensor.extract_slice %x[%offset] [%size] [2] : !row to !row
  return %y : !row
}

func.func @overwrite(%x: !row, %part: !row, %offset: index) -> !row {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %part, %c0 : !row
  %y = tensor.insert_slice %part into %x[%offset] [%size] [1] : !row into !row
  return %y : !row
}

func.func @concat(%a: !matrix, %b: !matrix) -> !matrix {
  %y = tensor.concat dim(0) %a, %b : (!matrix, !matrix) -> !matrix
  return %y : !matrix
}

func.func @pad(%x: !row, %before: index, %value: f32) -> !row {
  %y = tensor.pad %x low[%before] high[1] {
  ^bb0(%i: index):
    tensor.yield %value : f32
  } : !row to !row
  return %y : !row
}

func.func @reshape(%x: !matrix, %rows: index) -> tensor<?x3xf32> {
  %flat = tensor.collapse_shape %x [[0, 1]] : !matrix into !row
  %y = tensor.expand_shape %flat [[0, 1]] output_shape [%rows, 3] : !row into tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}

func.func @cast(%x: !row) -> tensor<4xf32> {
  %y = tensor.cast %x : !row to tensor<4xf32>
  return %y : tensor<4xf32>
}

func.func @gather(%table: !row, %indices: tensor<?xi32>) -> !row {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %indices, %c0 : tensor<?xi32>
  %empty = tensor.empty(%size) : !row
  %y = linalg.generic #each ins(%indices : tensor<?xi32>) outs(%empty : !row) {
  ^bb0(%number: i32, %unused: f32):
    %index = arith.index_cast %number : i32 to index
    %element = tensor.extract %table[%index] : !row
    linalg.yield %element : f32
  } -> !row
  return %y : !row
}

func.func @double_repeatedly(%x: tensor<7xf32>, %times: index) -> tensor<7xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %y = scf.for %time = %c0 to %times step %c1 iter_args(%z = %x) -> tensor<7xf32> {
    %doubled = linalg.add ins(%z, %z : tensor<7xf32>, tensor<7xf32>) outs(%z : tensor<7xf32>) -> tensor<7xf32>
    scf.yield %doubled : tensor<7xf32>
  }
  return %y : tensor<7xf32>
}

func.func @exported(%x: tensor<2xf32> {bufferize.result}) -> tensor<2xf32>
    attributes {llvm.emit_c_interface, llvm.linkage = #llvm.linkage<internal>} {
  %weights = arith.constant dense_resource<one_two> : tensor<2xf32>
  %y = arith.addf %x, %weights : tensor<2xf32>
  return %y : tensor<2xf32>
}

{-# dialect_resources: {builtin: {one_two: "0x040000000000803F00000040"}} #-}
