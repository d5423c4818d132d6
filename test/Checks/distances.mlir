// A check beside a distance does not read it, which would make it be stored.
// RUN: attn-compile %s --require-fusion --emit=fused -o - | FileCheck %s

// CHECK: attn.require {{.*}}is outside dimension 0 of 'table'
// CHECK: attn.attention
!x = tensor<512x64xf32>
!s = tensor<512x512xf32>
func.func @biased(%q: !x, %k: !x, %padding: tensor<512xf32>,
                  %buckets: tensor<512xindex>, %table: tensor<7xf32>) -> !x {
  %zeros = arith.constant dense<0.0> : !s
  %distances = linalg.generic {
      indexing_maps = [affine_map<(i, j, d) -> (i, d)>,
                       affine_map<(i, j, d) -> (j, d)>,
                       affine_map<(i, j, d) -> (i, j)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%q, %k : !x, !x) outs(%zeros : !s) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %difference = arith.subf %a, %b : f32
    %square = arith.mulf %difference, %difference : f32
    %next = arith.addf %sum, %square : f32
    linalg.yield %next : f32
  } -> !s
  %scores = arith.negf %distances : !s
  %padded = attn.mask %scores add %padding : !s, tensor<512xf32>
  %bias = tensor.generate {
  ^bb0(%i: index, %j: index):
    %bucket = tensor.extract %buckets[%j] : tensor<512xindex>
    %element = tensor.extract %table[%bucket] : tensor<7xf32>
    tensor.yield %element : f32
  } : !s
  %biased = attn.mask %padded add %bias : !s, !s
  %weights = attn.softmax %biased : !s
  %out = attn.matmul %weights, %k : (!s, !x) -> !x
  return %out : !x
}
