// RUN: attn-compile %s --emit=vector -o - --mtriple=x86_64-linux-gnu --mcpu=znver4 | FileCheck %s

// Sixteen bytes give two vectors, each from a table, and no element is scaled on its own.
// CHECK:     vector.load {{.*}} vector<16xi8>
// CHECK-NOT: arith.mulf {{.*}} vector<16xf32>
// CHECK:     llvm.x86.avx512.permvar.sf.512
// CHECK-NOT: arith.mulf {{.*}} vector<16xf32>
// CHECK:     llvm.x86.avx512.permvar.sf.512
// CHECK-NOT: arith.mulf {{.*}} vector<16xf32>
// CHECK:     math.fma

!query = tensor<1x64xf32>
!numbers = tensor<?x32xi8>
!scales = tensor<?x1xf32>
!cache = tensor<?x64xf32>
!scores = tensor<1x?xf32>

func.func @step(%q: !query, %numbers: !numbers, %scales: !scales, %v: !cache) -> !query {
  %k = attn.dequantize int4 %numbers scale %scales : (!numbers, !scales) -> !cache
  %dots = attn.matmul %q, %k transpose_rhs : (!query, !cache) -> !scores
  %weights = attn.softmax %dots : !scores
  %out = attn.matmul %weights, %v : (!scores, !cache) -> !query
  return %out : !query
}
