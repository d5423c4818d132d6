!wide = tensor<?x?x?xi16>
!narrow = tensor<?x?x?xi8>
!cache = tensor<8x2xf32>

func.func @copies(%x: !wide) -> (!wide, !narrow) {
  %narrow = arith.trunci %x : !wide to !narrow
  return %x, %narrow : !wide, !narrow
}

func.func @append(%row: tensor<1x2xf32>, %cache: !cache) -> (!cache, !cache) {
  %at = arith.constant 3 : index
  %new = attn.append %row to %cache at(%at : index) : tensor<1x2xf32>, !cache
  %half = attn.scale %new by 0.5 : !cache
  return %new, %half : !cache, !cache
}

func.func @truth(%flags: tensor<?xi1>) -> tensor<?xf32> {
  %numbers = arith.uitofp %flags : tensor<?xi1> to tensor<?xf32>
  return %numbers : tensor<?xf32>
}
