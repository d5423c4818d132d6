// The examples and every public op, as version 1 of the dialect wrote them. Never edit this file.

func.func @alibi(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?xf32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %mapped = linalg.map ins(%1 : tensor<?x?x?x?xf32>) outs(%1 : tensor<?x?x?x?xf32>)
    (%in: f32, %init: f32) {
      %5 = linalg.index 1 : index
      %6 = linalg.index 2 : index
      %7 = linalg.index 3 : index
      %8 = arith.subi %7, %6 : index
      %9 = arith.index_cast %8 : index to i32
      %10 = arith.sitofp %9 : i32 to f32
      %extracted = tensor.extract %arg3[%5] : tensor<?xf32>
      %11 = arith.mulf %extracted, %10 : f32
      %12 = arith.addf %in, %11 : f32
      linalg.yield %12 : f32
    }
  %2 = attn.mask %mapped causal top_left : tensor<?x?x?x?xf32>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @block_sparse(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x?xi1>) -> tensor<?x?x?x64xf32> {
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg1, %c2 : tensor<?x?x?x64xf32>
  %c128 = arith.constant 128 : index
  %generated = tensor.generate %dim, %dim_0 {
  ^bb0(%arg4: index, %arg5: index):
    %5 = arith.divui %arg4, %c128 : index
    %6 = arith.divui %arg5, %c128 : index
    %extracted = tensor.extract %arg3[%5, %6] : tensor<?x?xi1>
    tensor.yield %extracted : i1
  } : tensor<?x?xi1>
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 where %generated : tensor<?x?x?x?xf32>, tensor<?x?xi1>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @causal(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 causal top_left : tensor<?x?x?x?xf32>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @cross_attention(%arg0: tensor<?x?x512xf32>, %arg1: tensor<?x?x512xf32>, %arg2: tensor<512x512xf32>, %arg3: tensor<512xf32>, %arg4: tensor<512x512xf32>, %arg5: tensor<512xf32>, %arg6: tensor<512x512xf32>, %arg7: tensor<512xf32>, %arg8: tensor<512x512xf32>, %arg9: tensor<512xf32>) -> tensor<?x?x512xf32> {
  %0 = attn.linear %arg0, %arg2, %arg3 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  %1 = attn.linear %arg1, %arg4, %arg5 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  %2 = attn.linear %arg1, %arg6, %arg7 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  %3 = attn.split_heads %0 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %4 = attn.split_heads %1 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %5 = attn.split_heads %2 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %6 = attn.matmul %3, %4 transpose_rhs : (tensor<?x8x?x64xf32>, tensor<?x8x?x64xf32>) -> tensor<?x8x?x?xf32>
  %7 = attn.scale %6 by 1.250000e-01 : tensor<?x8x?x?xf32>
  %8 = attn.softmax %7 : tensor<?x8x?x?xf32>
  %9 = attn.matmul %8, %5 : (tensor<?x8x?x?xf32>, tensor<?x8x?x64xf32>) -> tensor<?x8x?x64xf32>
  %10 = attn.concat_heads %9 : tensor<?x8x?x64xf32> -> tensor<?x?x512xf32>
  %11 = attn.linear %10, %arg8, %arg9 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  return %11 : tensor<?x?x512xf32>
}

func.func @dense_bias(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x?x?xf32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %broadcasted = linalg.broadcast ins(%arg3 : tensor<?x?x?xf32>) outs(%1 : tensor<?x?x?x?xf32>) dimensions = [0] 
  %2 = arith.addf %1, %broadcasted : tensor<?x?x?x?xf32>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @documents(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x?xi32>) -> tensor<?x?x?x64xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c0 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %dim_1 = tensor.dim %arg1, %c2 : tensor<?x?x?x64xf32>
  %generated = tensor.generate %dim, %dim_0, %dim_1 {
  ^bb0(%arg4: index, %arg5: index, %arg6: index, %arg7: index):
    %extracted = tensor.extract %arg3[%arg4, %arg6] : tensor<?x?xi32>
    %extracted_2 = tensor.extract %arg3[%arg4, %arg7] : tensor<?x?xi32>
    %6 = arith.cmpi eq, %extracted, %extracted_2 : i32
    tensor.yield %6 : i1
  } : tensor<?x1x?x?xi1>
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 causal top_left : tensor<?x?x?x?xf32>
  %3 = attn.mask %2 where %generated : tensor<?x?x?x?xf32>, tensor<?x1x?x?xi1>
  %4 = attn.softmax %3 : tensor<?x?x?x?xf32>
  %5 = attn.matmul %4, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %5 : tensor<?x?x?x64xf32>
}

func.func @grouped(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs grouped : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 causal bottom_right : tensor<?x?x?x?xf32>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 grouped : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @lengths(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?xi32>) -> tensor<?x?x?x64xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c0 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg1, %c2 : tensor<?x?x?x64xf32>
  %generated = tensor.generate %dim, %dim_0 {
  ^bb0(%arg4: index, %arg5: index, %arg6: index, %arg7: index):
    %extracted = tensor.extract %arg3[%arg4] : tensor<?xi32>
    %5 = arith.index_cast %arg7 : index to i32
    %6 = arith.cmpi slt, %5, %extracted : i32
    tensor.yield %6 : i1
  } : tensor<?x1x1x?xi1>
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 where %generated : tensor<?x?x?x?xf32>, tensor<?x1x1x?xi1>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @llama(%arg0: tensor<?x?x512xf32>, %arg1: tensor<512x512xf32>, %arg2: tensor<128x512xf32>, %arg3: tensor<128x512xf32>, %arg4: tensor<512x512xf32>, %arg5: tensor<?x2x?x64xf32>, %arg6: tensor<?x2x?x64xf32>, %arg7: index) -> (tensor<?x?x512xf32> {attn.name = "out"}, tensor<?x2x?x64xf32> {attn.name = "keys"}, tensor<?x2x?x64xf32> {attn.name = "values"}) {
  %0 = attn.linear %arg0, %arg1 : (tensor<?x?x512xf32>, tensor<512x512xf32>) -> tensor<?x?x512xf32>
  %1 = attn.linear %arg0, %arg2 : (tensor<?x?x512xf32>, tensor<128x512xf32>) -> tensor<?x?x128xf32>
  %2 = attn.linear %arg0, %arg3 : (tensor<?x?x512xf32>, tensor<128x512xf32>) -> tensor<?x?x128xf32>
  %3 = attn.split_heads %0 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %4 = attn.split_heads %1 into 2 : tensor<?x?x128xf32> -> tensor<?x2x?x64xf32>
  %5 = attn.split_heads %2 into 2 : tensor<?x?x128xf32> -> tensor<?x2x?x64xf32>
  %6 = attn.rope %3 half_split at(%arg7 : index) {base = 5.000000e+05 : f64} : tensor<?x8x?x64xf32>
  %7 = attn.rope %4 half_split at(%arg7 : index) {base = 5.000000e+05 : f64} : tensor<?x2x?x64xf32>
  %8 = attn.append %7 to %arg5 at(%arg7 : index) : tensor<?x2x?x64xf32>, tensor<?x2x?x64xf32>
  %9 = attn.append %5 to %arg6 at(%arg7 : index) : tensor<?x2x?x64xf32>, tensor<?x2x?x64xf32>
  %10 = attn.matmul %6, %8 transpose_rhs grouped : (tensor<?x8x?x64xf32>, tensor<?x2x?x64xf32>) -> tensor<?x8x?x?xf32>
  %11 = attn.scale %10 by 1.250000e-01 : tensor<?x8x?x?xf32>
  %12 = attn.mask %11 causal offset %arg7 : tensor<?x8x?x?xf32>
  %13 = attn.softmax %12 : tensor<?x8x?x?xf32>
  %14 = attn.matmul %13, %9 grouped : (tensor<?x8x?x?xf32>, tensor<?x2x?x64xf32>) -> tensor<?x8x?x64xf32>
  %15 = attn.concat_heads %14 : tensor<?x8x?x64xf32> -> tensor<?x?x512xf32>
  %16 = attn.linear %15, %arg4 : (tensor<?x?x512xf32>, tensor<512x512xf32>) -> tensor<?x?x512xf32>
  return %16, %8, %9 : tensor<?x?x512xf32>, tensor<?x2x?x64xf32>, tensor<?x2x?x64xf32>
}

func.func private @attend(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>) -> (tensor<?x?x?x64xf32>, tensor<?x?x?xf32>) {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.logsumexp %1 : tensor<?x?x?x?xf32> -> tensor<?x?x?xf32>
  %3 = attn.softmax %1 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4, %2 : tensor<?x?x?x64xf32>, tensor<?x?x?xf32>
}
func.func @merge(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x?x?x64xf32>, %arg4: tensor<?x?x?x64xf32>) -> (tensor<?x?x?x64xf32> {attn.name = "out"}, tensor<?x?x?xf32> {attn.name = "lse"}) {
  %0:2 = call @attend(%arg0, %arg1, %arg2) : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> (tensor<?x?x?x64xf32>, tensor<?x?x?xf32>)
  %1:2 = call @attend(%arg0, %arg3, %arg4) : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> (tensor<?x?x?x64xf32>, tensor<?x?x?xf32>)
  %result, %lse = attn.merge %0#0, %0#1, %1#0, %1#1 : tensor<?x?x?x64xf32>, tensor<?x?x?xf32>
  return %result, %lse : tensor<?x?x?x64xf32>, tensor<?x?x?xf32>
}

func.func @multi_head(%arg0: tensor<?x?x512xf32>, %arg1: tensor<512x512xf32>, %arg2: tensor<512xf32>, %arg3: tensor<512x512xf32>, %arg4: tensor<512xf32>, %arg5: tensor<512x512xf32>, %arg6: tensor<512xf32>, %arg7: tensor<512x512xf32>, %arg8: tensor<512xf32>) -> tensor<?x?x512xf32> {
  %0 = attn.linear %arg0, %arg1, %arg2 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  %1 = attn.linear %arg0, %arg3, %arg4 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  %2 = attn.linear %arg0, %arg5, %arg6 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  %3 = attn.split_heads %0 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %4 = attn.split_heads %1 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %5 = attn.split_heads %2 into 8 : tensor<?x?x512xf32> -> tensor<?x8x?x64xf32>
  %6 = attn.matmul %3, %4 transpose_rhs : (tensor<?x8x?x64xf32>, tensor<?x8x?x64xf32>) -> tensor<?x8x?x?xf32>
  %7 = attn.scale %6 by 1.250000e-01 : tensor<?x8x?x?xf32>
  %8 = attn.softmax %7 : tensor<?x8x?x?xf32>
  %9 = attn.matmul %8, %5 : (tensor<?x8x?x?xf32>, tensor<?x8x?x64xf32>) -> tensor<?x8x?x64xf32>
  %10 = attn.concat_heads %9 : tensor<?x8x?x64xf32> -> tensor<?x?x512xf32>
  %11 = attn.linear %10, %arg7, %arg8 : (tensor<?x?x512xf32>, tensor<512x512xf32>, tensor<512xf32>) -> tensor<?x?x512xf32>
  return %11 : tensor<?x?x512xf32>
}

func.func @padding(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x1x1x?xi1>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 where %arg3 : tensor<?x?x?x?xf32>, tensor<?x1x1x?xi1>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @paged(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x?xi32>, %arg4: tensor<?xi32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.paged %arg1, %arg3 : (tensor<?x?x?x64xf32>, tensor<?x?xi32>) -> tensor<?x?x?x64xf32>
  %1 = attn.paged %arg2, %arg3 : (tensor<?x?x?x64xf32>, tensor<?x?xi32>) -> tensor<?x?x?x64xf32>
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c0 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %dim_1 = tensor.dim %0, %c2 : tensor<?x?x?x64xf32>
  %generated = tensor.generate %dim, %dim_0, %dim_1 {
  ^bb0(%arg5: index, %arg6: index, %arg7: index, %arg8: index):
    %7 = arith.subi %arg8, %arg7 : index
    %8 = arith.addi %7, %dim_0 : index
    %extracted = tensor.extract %arg4[%arg5] : tensor<?xi32>
    %9 = arith.index_cast %extracted : i32 to index
    %10 = arith.cmpi sle, %8, %9 : index
    tensor.yield %10 : i1
  } : tensor<?x1x?x?xi1>
  %2 = attn.matmul %arg0, %0 transpose_rhs grouped : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %3 = attn.scale %2 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %4 = attn.mask %3 where %generated : tensor<?x?x?x?xf32>, tensor<?x1x?x?xi1>
  %5 = attn.softmax %4 : tensor<?x?x?x?xf32>
  %6 = attn.matmul %5, %1 grouped : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %6 : tensor<?x?x?x64xf32>
}

func.func @prefix_lm(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: index) -> tensor<?x?x?x64xf32> {
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg1, %c2 : tensor<?x?x?x64xf32>
  %generated = tensor.generate %dim, %dim_0 {
  ^bb0(%arg4: index, %arg5: index):
    %5 = arith.cmpi sle, %arg5, %arg4 : index
    %6 = arith.cmpi slt, %arg5, %arg3 : index
    %7 = arith.ori %5, %6 : i1
    tensor.yield %7 : i1
  } : tensor<?x?xi1>
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 where %generated : tensor<?x?x?x?xf32>, tensor<?x?xi1>
  %3 = attn.softmax %2 : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @qk_norm(%arg0: tensor<?x?x256xf32>, %arg1: tensor<256x256xf32>, %arg2: tensor<256x256xf32>, %arg3: tensor<256x256xf32>, %arg4: tensor<256x256xf32>, %arg5: tensor<64xf32>, %arg6: tensor<64xf32>, %arg7: tensor<?x?xi64>) -> tensor<?x?x256xf32> {
  %0 = attn.linear %arg0, %arg1 : (tensor<?x?x256xf32>, tensor<256x256xf32>) -> tensor<?x?x256xf32>
  %1 = attn.linear %arg0, %arg2 : (tensor<?x?x256xf32>, tensor<256x256xf32>) -> tensor<?x?x256xf32>
  %2 = attn.linear %arg0, %arg3 : (tensor<?x?x256xf32>, tensor<256x256xf32>) -> tensor<?x?x256xf32>
  %3 = attn.split_heads %0 into 4 : tensor<?x?x256xf32> -> tensor<?x4x?x64xf32>
  %4 = attn.split_heads %1 into 4 : tensor<?x?x256xf32> -> tensor<?x4x?x64xf32>
  %5 = attn.split_heads %2 into 4 : tensor<?x?x256xf32> -> tensor<?x4x?x64xf32>
  %6 = attn.group_norm rms %3 axes [3] weight(%arg5 : tensor<64xf32>) : tensor<?x4x?x64xf32>
  %7 = attn.group_norm rms %4 axes [3] weight(%arg6 : tensor<64xf32>) : tensor<?x4x?x64xf32>
  %8 = attn.rope %6 interleaved at(%arg7 : tensor<?x?xi64>) {width = 32 : i64} : tensor<?x4x?x64xf32>
  %9 = attn.rope %7 interleaved at(%arg7 : tensor<?x?xi64>) {width = 32 : i64} : tensor<?x4x?x64xf32>
  %10 = attn.matmul %8, %9 transpose_rhs : (tensor<?x4x?x64xf32>, tensor<?x4x?x64xf32>) -> tensor<?x4x?x?xf32>
  %11 = attn.scale %10 by 1.250000e-01 : tensor<?x4x?x?xf32>
  %12 = attn.mask %11 causal top_left : tensor<?x4x?x?xf32>
  %13 = attn.softmax %12 : tensor<?x4x?x?xf32>
  %14 = attn.matmul %13, %5 : (tensor<?x4x?x?xf32>, tensor<?x4x?x64xf32>) -> tensor<?x4x?x64xf32>
  %15 = attn.concat_heads %14 : tensor<?x4x?x64xf32> -> tensor<?x?x256xf32>
  %16 = attn.linear %15, %arg4 : (tensor<?x?x256xf32>, tensor<256x256xf32>) -> tensor<?x?x256xf32>
  return %16 : tensor<?x?x256xf32>
}

func.func @relative_bias(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?x?xf32>, %arg4: tensor<?xi32>) -> tensor<?x?x?x64xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg4, %c0 : tensor<?xi32>
  %0 = arith.divui %dim, %c2 : index
  %1 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %2 = attn.scale %1 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %mapped = linalg.map ins(%2 : tensor<?x?x?x?xf32>) outs(%2 : tensor<?x?x?x?xf32>)
    (%in: f32, %init: f32) {
      %5 = linalg.index 1 : index
      %6 = linalg.index 2 : index
      %7 = linalg.index 3 : index
      %8 = arith.subi %7, %6 : index
      %9 = arith.addi %8, %0 : index
      %extracted = tensor.extract %arg4[%9] : tensor<?xi32>
      %10 = arith.index_cast %extracted : i32 to index
      %extracted_0 = tensor.extract %arg3[%5, %10] : tensor<?x?xf32>
      %11 = arith.addf %in, %extracted_0 : f32
      linalg.yield %11 : f32
    }
  %3 = attn.softmax %mapped : tensor<?x?x?x?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @retention(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?xf64>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.decay %1 by %arg3 causal top_left : tensor<?x?x?x?xf32>, tensor<?xf64>
  %3 = attn.matmul %2, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  %4 = attn.group_norm %3 axes [3] : tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @retention_layer(%arg0: tensor<?x?x256xf32>, %arg1: tensor<?x4x64x128xf32>, %arg2: index, %arg3: tensor<256x256xf32>, %arg4: tensor<256x256xf32>, %arg5: tensor<512x256xf32>, %arg6: tensor<512x256xf32>, %arg7: tensor<512xf32>, %arg8: tensor<512xf32>, %arg9: tensor<256x512xf32>) -> (tensor<?x?x256xf32>, tensor<?x4x64x128xf32>) {
  %0 = attn.linear %arg0, %arg3 : (tensor<?x?x256xf32>, tensor<256x256xf32>) -> tensor<?x?x256xf32>
  %1 = attn.linear %arg0, %arg4 : (tensor<?x?x256xf32>, tensor<256x256xf32>) -> tensor<?x?x256xf32>
  %2 = attn.linear %arg0, %arg5 : (tensor<?x?x256xf32>, tensor<512x256xf32>) -> tensor<?x?x512xf32>
  %3 = attn.linear %arg0, %arg6 : (tensor<?x?x256xf32>, tensor<512x256xf32>) -> tensor<?x?x512xf32>
  %4 = attn.split_heads %0 into 4 : tensor<?x?x256xf32> -> tensor<?x4x?x64xf32>
  %5 = attn.split_heads %1 into 4 : tensor<?x?x256xf32> -> tensor<?x4x?x64xf32>
  %6 = attn.split_heads %2 into 4 : tensor<?x?x512xf32> -> tensor<?x4x?x128xf32>
  %7 = attn.rope %4 interleaved at(%arg2 : index) : tensor<?x4x?x64xf32>
  %8 = attn.rope %5 interleaved at(%arg2 : index) : tensor<?x4x?x64xf32>
  %9 = attn.scale %8 by 1.250000e-01 : tensor<?x4x?x64xf32>
  %cst = arith.constant dense<[9.687500e-01, 9.843750e-01, 0.9921875, 0.99609375]> : tensor<4xf64>
  %10 = attn.matmul %7, %9 transpose_rhs : (tensor<?x4x?x64xf32>, tensor<?x4x?x64xf32>) -> tensor<?x4x?x?xf32>
  %11 = attn.decay %10 by %cst causal top_left : tensor<?x4x?x?xf32>, tensor<4xf64>
  %12 = attn.matmul %11, %6 : (tensor<?x4x?x?xf32>, tensor<?x4x?x128xf32>) -> tensor<?x4x?x128xf32>
  %13 = attn.read_state %7, %arg1 by %cst : (tensor<?x4x?x64xf32>, tensor<?x4x64x128xf32>, tensor<4xf64>) -> tensor<?x4x?x128xf32>
  %14 = arith.addf %12, %13 : tensor<?x4x?x128xf32>
  %15 = attn.update_state %9, %6 by %cst from %arg1 : (tensor<?x4x?x64xf32>, tensor<?x4x?x128xf32>, tensor<4xf64>, tensor<?x4x64x128xf32>) -> tensor<?x4x64x128xf32>
  %16 = attn.concat_heads %14 : tensor<?x4x?x128xf32> -> tensor<?x?x512xf32>
  %17 = attn.group_norm %16 axes [2] groups 4 weight(%arg7 : tensor<512xf32>) bias(%arg8 : tensor<512xf32>) : tensor<?x?x512xf32>
  %mapped = linalg.map ins(%17, %3 : tensor<?x?x512xf32>, tensor<?x?x512xf32>) outs(%17 : tensor<?x?x512xf32>)
    (%in: f32, %in_0: f32, %init: f32) {
      %cst_1 = arith.constant 1.000000e+00 : f32
      %19 = arith.negf %in_0 : f32
      %20 = math.exp %19 : f32
      %21 = arith.addf %cst_1, %20 : f32
      %22 = arith.divf %in_0, %21 : f32
      %23 = arith.mulf %22, %in : f32
      linalg.yield %23 : f32
    }
  %18 = attn.linear %mapped, %arg9 : (tensor<?x?x512xf32>, tensor<256x512xf32>) -> tensor<?x?x256xf32>
  return %18, %15 : tensor<?x?x256xf32>, tensor<?x4x64x128xf32>
}

func.func @single_head(%arg0: tensor<?x?x512xf32>, %arg1: tensor<64x512xf32>, %arg2: tensor<64x512xf32>, %arg3: tensor<64x512xf32>) -> (tensor<?x?x64xf32> {attn.name = "out"}, tensor<?x?x?xf32> {attn.name = "weights"}) {
  %0 = attn.linear %arg0, %arg1 : (tensor<?x?x512xf32>, tensor<64x512xf32>) -> tensor<?x?x64xf32>
  %1 = attn.linear %arg0, %arg2 : (tensor<?x?x512xf32>, tensor<64x512xf32>) -> tensor<?x?x64xf32>
  %2 = attn.linear %arg0, %arg3 : (tensor<?x?x512xf32>, tensor<64x512xf32>) -> tensor<?x?x64xf32>
  %3 = attn.matmul %0, %1 transpose_rhs : (tensor<?x?x64xf32>, tensor<?x?x64xf32>) -> tensor<?x?x?xf32>
  %4 = attn.scale %3 by 1.250000e-01 : tensor<?x?x?xf32>
  %5 = attn.softmax %4 : tensor<?x?x?xf32>
  %6 = attn.matmul %5, %2 : (tensor<?x?x?xf32>, tensor<?x?x64xf32>) -> tensor<?x?x64xf32>
  return %6, %5 : tensor<?x?x64xf32>, tensor<?x?x?xf32>
}

func.func @sink_logits(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: tensor<?xf32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 causal top_left : tensor<?x?x?x?xf32>
  %3 = attn.softmax %2 sink %arg3 : tensor<?x?x?x?xf32>, tensor<?xf32>
  %4 = attn.matmul %3, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %4 : tensor<?x?x?x64xf32>
}

func.func @softcap(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.scale %1 by 0.033333333333333333 : tensor<?x?x?x?xf32>
  %3 = math.tanh %2 : tensor<?x?x?x?xf32>
  %4 = attn.scale %3 by 3.000000e+01 : tensor<?x?x?x?xf32>
  %5 = attn.mask %4 causal top_left : tensor<?x?x?x?xf32>
  %6 = attn.softmax %5 : tensor<?x?x?x?xf32>
  %7 = attn.matmul %6, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %7 : tensor<?x?x?x64xf32>
}

func.func private @swap(%arg0: tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c0 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg0, %c1 : tensor<?x?x?x64xf32>
  %dim_1 = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %0 = tensor.empty(%dim, %dim_1, %dim_0) : tensor<?x?x?x64xf32>
  %transposed = linalg.transpose ins(%arg0 : tensor<?x?x?x64xf32>) outs(%0 : tensor<?x?x?x64xf32>) permutation = [0, 2, 1, 3] 
  return %transposed : tensor<?x?x?x64xf32>
}
func.func @token_major(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32> {
  %0 = call @swap(%arg0) : (tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  %1 = call @swap(%arg1) : (tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  %2 = call @swap(%arg2) : (tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  %3 = attn.matmul %0, %1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %4 = attn.scale %3 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %5 = attn.mask %4 causal top_left : tensor<?x?x?x?xf32>
  %6 = attn.softmax %5 : tensor<?x?x?x?xf32>
  %7 = attn.matmul %6, %2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  %8 = call @swap(%7) : (tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %8 : tensor<?x?x?x64xf32>
}

func.func @window(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: index) -> tensor<?x?x?x64xf32> {
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg1, %c2 : tensor<?x?x?x64xf32>
  %generated = tensor.generate %dim, %dim_0 {
  ^bb0(%arg4: index, %arg5: index):
    %6 = arith.subi %arg4, %arg5 : index
    %7 = arith.cmpi slt, %6, %arg3 : index
    tensor.yield %7 : i1
  } : tensor<?x?xi1>
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 causal top_left : tensor<?x?x?x?xf32>
  %3 = attn.mask %2 where %generated : tensor<?x?x?x?xf32>, tensor<?x?xi1>
  %4 = attn.softmax %3 : tensor<?x?x?x?xf32>
  %5 = attn.matmul %4, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %5 : tensor<?x?x?x64xf32>
}

func.func @window_sinks(%arg0: tensor<?x?x?x64xf32>, %arg1: tensor<?x?x?x64xf32>, %arg2: tensor<?x?x?x64xf32>, %arg3: index, %arg4: index) -> tensor<?x?x?x64xf32> {
  %c2 = arith.constant 2 : index
  %dim = tensor.dim %arg0, %c2 : tensor<?x?x?x64xf32>
  %dim_0 = tensor.dim %arg1, %c2 : tensor<?x?x?x64xf32>
  %generated = tensor.generate %dim, %dim_0 {
  ^bb0(%arg5: index, %arg6: index):
    %6 = arith.subi %arg5, %arg6 : index
    %7 = arith.cmpi slt, %6, %arg3 : index
    %8 = arith.cmpi slt, %arg6, %arg4 : index
    %9 = arith.ori %7, %8 : i1
    tensor.yield %9 : i1
  } : tensor<?x?xi1>
  %0 = attn.matmul %arg0, %arg1 transpose_rhs : (tensor<?x?x?x64xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x?xf32>
  %1 = attn.scale %0 by 1.250000e-01 : tensor<?x?x?x?xf32>
  %2 = attn.mask %1 causal top_left : tensor<?x?x?x?xf32>
  %3 = attn.mask %2 where %generated : tensor<?x?x?x?xf32>, tensor<?x?xi1>
  %4 = attn.softmax %3 : tensor<?x?x?x?xf32>
  %5 = attn.matmul %4, %arg2 : (tensor<?x?x?x?xf32>, tensor<?x?x?x64xf32>) -> tensor<?x?x?x64xf32>
  return %5 : tensor<?x?x?x64xf32>
}

func.func @op_append(%arg0: tensor<?x8x1x64xf16>, %arg1: tensor<?x8x?x64xf16>, %arg2: index) -> tensor<?x8x?x64xf16> {
  %0 = attn.append %arg0 to %arg1 at(%arg2 : index) : tensor<?x8x1x64xf16>, tensor<?x8x?x64xf16>
  return %0 : tensor<?x8x?x64xf16>
}

func.func @op_biased(%arg0: tensor<128x64xf32>, %arg1: tensor<128x64xf32>, %arg2: tensor<128x64xf32>, %arg3: tensor<128xf32>) -> tensor<128x64xf32> {
  %0 = tensor.empty() : tensor<128x64xf32>
  %1 = attn.attention ins(%arg0, %arg1, %arg2 : tensor<128x64xf32>, tensor<128x64xf32>, tensor<128x64xf32>) captures(%arg3 : tensor<128xf32>) outs(%0 : tensor<128x64xf32>) {scale = 1.250000e-01 : f64} score {
  ^bb0(%arg4: f32, %arg5: index, %arg6: index, %arg7: !attn.table<1, f32>):
    %2 = attn.read %arg7[%arg6 : index] : !attn.table<1, f32>
    %3 = arith.addf %arg4, %2 : f32
    attn.yield %3 : f32
  } mask {
  ^bb0(%arg4: index, %arg5: index, %arg6: !attn.table<1, f32>):
    %2 = arith.cmpi sle, %arg5, %arg4 : index
    attn.yield %2 : i1
  } -> tensor<128x64xf32>
  return %1 : tensor<128x64xf32>
}

func.func @op_join(%arg0: tensor<8x?x64xf32>) -> tensor<?x512xf32> {
  %0 = attn.concat_heads %arg0 : tensor<8x?x64xf32> -> tensor<?x512xf32>
  return %0 : tensor<?x512xf32>
}

func.func @op_decay(%arg0: tensor<8x?x?xf32>, %arg1: tensor<8xf64>) -> tensor<8x?x?xf32> {
  %0 = attn.decay %arg0 by %arg1 causal top_left : tensor<8x?x?xf32>, tensor<8xf64>
  return %0 : tensor<8x?x?xf32>
}

func.func @op_norms(%arg0: tensor<?x?x512xf32>, %arg1: tensor<512xf32>, %arg2: tensor<512xf32>) -> (tensor<?x?x512xf32>, tensor<?x?x512xf32>) {
  %0 = attn.group_norm %arg0 axes [2] groups 8 weight(%arg1 : tensor<512xf32>) bias(%arg2 : tensor<512xf32>) : tensor<?x?x512xf32>
  %1 = attn.group_norm rms %arg0 axes [2] {epsilon = 9.9999999999999995E-7 : f64} : tensor<?x?x512xf32>
  return %0, %1 : tensor<?x?x512xf32>, tensor<?x?x512xf32>
}

func.func @op_project(%arg0: tensor<?x?x512xf32>, %arg1: tensor<256x512xf32>, %arg2: tensor<256xf32>) -> tensor<?x?x256xf32> {
  %0 = attn.linear %arg0, %arg1, %arg2 : (tensor<?x?x512xf32>, tensor<256x512xf32>, tensor<256xf32>) -> tensor<?x?x256xf32>
  return %0 : tensor<?x?x256xf32>
}

func.func @op_lse(%arg0: tensor<?x?xf32>) -> tensor<?xf32> {
  %0 = attn.logsumexp %arg0 : tensor<?x?xf32> -> tensor<?xf32>
  return %0 : tensor<?xf32>
}

func.func @op_masks(%arg0: tensor<?x?xf32>, %arg1: index, %arg2: tensor<?xi1>, %arg3: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = attn.mask %arg0 causal top_left : tensor<?x?xf32>
  %1 = attn.mask %0 causal bottom_right : tensor<?x?xf32>
  %2 = attn.mask %1 causal offset %arg1 : tensor<?x?xf32>
  %3 = attn.mask %2 where %arg2 : tensor<?x?xf32>, tensor<?xi1>
  %4 = attn.mask %3 add %arg3 : tensor<?x?xf32>, tensor<?x?xf32>
  return %4 : tensor<?x?xf32>
}

func.func @op_dots(%arg0: tensor<8x?x64xf16>, %arg1: tensor<2x?x64xf16>) -> tensor<8x?x?xf32> {
  %0 = attn.matmul %arg0, %arg1 transpose_rhs grouped : (tensor<8x?x64xf16>, tensor<2x?x64xf16>) -> tensor<8x?x?xf32>
  return %0 : tensor<8x?x?xf32>
}

func.func @op_merge(%arg0: tensor<?x64xf32>, %arg1: tensor<?xf32>, %arg2: tensor<?x64xf32>, %arg3: tensor<?xf32>) -> tensor<?x64xf32> {
  %result, %lse = attn.merge %arg0, %arg1, %arg2, %arg3 : tensor<?x64xf32>, tensor<?xf32>
  return %result : tensor<?x64xf32>
}

func.func @op_keys(%arg0: tensor<?x8x16x64xf16>, %arg1: tensor<?x?xi32>) -> tensor<?x8x?x64xf16> {
  %0 = attn.paged %arg0, %arg1 : (tensor<?x8x16x64xf16>, tensor<?x?xi32>) -> tensor<?x8x?x64xf16>
  return %0 : tensor<?x8x?x64xf16>
}

func.func @op_read(%arg0: tensor<8x?x64xf32>, %arg1: tensor<8x64x64xf32>, %arg2: f64) -> tensor<8x?x64xf32> {
  %0 = attn.read_state %arg0, %arg1 by %arg2 : (tensor<8x?x64xf32>, tensor<8x64x64xf32>, f64) -> tensor<8x?x64xf32>
  return %0 : tensor<8x?x64xf32>
}

func.func @op_rotate(%arg0: tensor<?x8x?x64xf32>, %arg1: index, %arg2: tensor<?x?xi64>, %arg3: tensor<32xf32>) -> (tensor<?x8x?x64xf32>, tensor<?x8x?x64xf32>) {
  %0 = attn.rope %arg0 interleaved at(%arg1 : index) {base = 5.000000e+05 : f64, width = 32 : i64} : tensor<?x8x?x64xf32>
  %1 = attn.rope %arg0 half_split at(%arg2 : tensor<?x?xi64>) frequencies(%arg3 : tensor<32xf32>) : tensor<?x8x?x64xf32>
  return %0, %1 : tensor<?x8x?x64xf32>, tensor<?x8x?x64xf32>
}

func.func @op_scale(%arg0: tensor<?x?xf32>, %arg1: f32) -> tensor<?x?xf32> {
  %0 = attn.scale %arg0 by 1.250000e-01 : tensor<?x?xf32>
  %1 = attn.scale %0 by %arg1 : tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

func.func @op_softmax(%arg0: tensor<8x?x?xf32>, %arg1: tensor<8xf32>) -> tensor<8x?x?xf32> {
  %0 = attn.softmax %arg0 sink %arg1 : tensor<8x?x?xf32>, tensor<8xf32>
  return %0 : tensor<8x?x?xf32>
}

func.func @op_split(%arg0: tensor<?x512xf32>) -> tensor<8x?x64xf32> {
  %0 = attn.split_heads %arg0 into 8 : tensor<?x512xf32> -> tensor<8x?x64xf32>
  return %0 : tensor<8x?x64xf32>
}

func.func @op_update(%arg0: tensor<8x?x64xf32>, %arg1: tensor<8x?x64xf32>, %arg2: tensor<8x64x64xf32>, %arg3: f64) -> tensor<8x64x64xf32> {
  %0 = attn.update_state %arg0, %arg1 by %arg3 from %arg2 : (tensor<8x?x64xf32>, tensor<8x?x64xf32>, f64, tensor<8x64x64xf32>) -> tensor<8x64x64xf32>
  return %0 : tensor<8x64x64xf32>
}
