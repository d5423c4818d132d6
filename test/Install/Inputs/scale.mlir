func.func @scale(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = attn.scale %x by 2.0 : tensor<?xf32>
  return %y : tensor<?xf32>
}
