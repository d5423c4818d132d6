!matrix = tensor<?x?xf32>

func.func @subtract(%a: !matrix, %b: !matrix) -> !matrix {
  %difference = arith.subf %a, %b : !matrix
  return %difference : !matrix
}

func.func @types(%half: tensor<?xf16>, %brain: tensor<?xbf16>, %flags: tensor<?xi1>,
                 %counts: tensor<?xi64>)
    -> (tensor<?xf16> {attn.name = "half"}, tensor<?xbf16> {attn.name = "a \"brain\""},
        tensor<?xi1>, tensor<?xi64>) {
  return %half, %brain, %flags, %counts
      : tensor<?xf16>, tensor<?xbf16>, tensor<?xi1>, tensor<?xi64>
}

func.func @scalars(%x: f32, %n: i8, %on: i1) -> tensor<2xf32> {
  %real = arith.sitofp %n : i8 to f32
  %chosen = arith.select %on, %real, %x : f32
  %both = tensor.from_elements %x, %chosen : tensor<2xf32>
  return %both : tensor<2xf32>
}

func.func @names(%a: !matrix, %b: !matrix)
    -> (!matrix {attn.name = "../outside"}, !matrix {attn.name = "/layer/Relu_output_0"},
        !matrix {attn.name = "_layer_Relu_output_0"}) {
  return %a, %a, %b : !matrix, !matrix, !matrix
}
