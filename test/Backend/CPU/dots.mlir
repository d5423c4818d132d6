// RUN: attn-compile %s --emit=vector -o - --mtriple=x86_64-linux-gnu --mcpu=haswell \
// RUN:   | FileCheck %s --implicit-check-not='arith.extf {{.*}} vector<16xbf16>'

// One load of bf16 gives two vectors, by a shift and by a mask.
// CHECK:      %[[LOAD:.*]] = vector.load {{.*}} vector<16xbf16>
// CHECK-NEXT: %[[PAIRS:.*]] = vector.bitcast %[[LOAD]] : {{.*}} to vector<8xi32>
// CHECK:      arith.shli %[[PAIRS]]
// CHECK:      arith.andi %[[PAIRS]]

!query = tensor<1x64xbf16>
!cache = tensor<?x64xbf16>
!scores = tensor<1x?xf32>

func.func @step(%q: !query, %k: !cache, %v: !cache) -> !query {
  %dots = attn.matmul %q, %k transpose_rhs : (!query, !cache) -> !scores
  %weights = attn.softmax %dots : !scores
  %out = attn.matmul %weights, %v : (!scores, !cache) -> !query
  return %out : !query
}
