// The names are those that a wrapper could trip over.
func.func @attn(%a: tensor<?x1xf32>, %context: f32)
    -> (tensor<?x1xf32> {attn.name = "attn"}, tensor<?x1xf16>) {
  %rest = linalg.map ins(%a : tensor<?x1xf32>) outs(%a : tensor<?x1xf32>)
      (%x: f32, %unused: f32) {
    %square = arith.mulf %x, %x fastmath<contract> : f32
    %difference = arith.subf %square, %context fastmath<contract> : f32
    linalg.yield %difference : f32
  }
  %half = arith.truncf %a : tensor<?x1xf32> to tensor<?x1xf16>
  return %rest, %half : tensor<?x1xf32>, tensor<?x1xf16>
}
