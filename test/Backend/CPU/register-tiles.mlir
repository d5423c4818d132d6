// One emitter fills the registers of each vector unit.

// DEFINE: %{x86} = attn-compile - --emit=vector -o - --mtriple=x86_64-linux-gnu
// DEFINE: %{arm} = attn-compile - --emit=vector -o - --mtriple=aarch64-linux-gnu
// DEFINE: %{match} = FileCheck %s --implicit-check-not=attn.partial --check-prefix

// RUN: sed s/TYPE/f32/ %s | %{x86} --mcpu=skylake-avx512 | %{match}=AVX512
// RUN: sed s/TYPE/f32/ %s | %{x86} --mcpu=haswell | %{match}=AVX2
// RUN: sed s/TYPE/f32/ %s | %{arm} | %{match}=NEON
// RUN: sed s/TYPE/bf16/ %s | %{x86} --mcpu=znver4 | %{match}=PAIRS
// RUN: sed s/TYPE/bf16/ %s | %{x86} --mcpu=skylake-avx512 | %{match}=WIDENED
// Intel's vdpbf16ps is slower than widening.
// RUN: sed s/TYPE/bf16/ %s | %{x86} --mcpu=cooperlake | %{match}=WIDENED

// Decoding comes first: four rows share each vector of K, read in place.
// AVX512:      :16 = scf.for {{.*}} step %c16
// AVX512:      llvm.intr.prefetch
// AVX512:      vector.shuffle

// Then prefill: two groups of queries by eight keys...
// AVX512:      :16 = scf.for {{.*}} to %c64{{(_[0-9]+)?}} step %c1{{(_[0-9]+)?}} iter_args
// AVX512-COUNT-2:  vector.load {{.*}} memref<16x64x16xf32>, vector<16xf32>
// AVX512-COUNT-16: math.fma {{.*}} : vector<16xf32>
// AVX512-NEXT: scf.yield
// ...and one group by eight keys for a ragged tile.
// AVX512:      :8 = scf.for {{.*}} to %c64{{(_[0-9]+)?}} step %c1{{(_[0-9]+)?}} iter_args

// AVX2:        :12 = scf.for
// AVX2-COUNT-12: math.fma {{.*}} : vector<8xf32>
// AVX2-NEXT:   scf.yield

// NEON:        :16 = scf.for {{.*}} to %c64{{(_[0-9]+)?}} step %c1{{(_[0-9]+)?}} iter_args
// NEON-COUNT-16: math.fma {{.*}} : vector<4xf32>
// NEON-NEXT:   scf.yield

// PAIRS-COUNT-16: x86vector.avx512.dot {{.*}} : vector<32xbf16> -> vector<16xf32>
// PAIRS-NEXT:  scf.yield

// WIDENED-NOT: x86vector
// WIDENED:     arith.extf {{.*}} : vector<16xbf16> to vector<16xf32>
// WIDENED-NOT: x86vector

!head = tensor<?x64xTYPE>
!scores = tensor<?x?xf32>

func.func @head(%q: !head, %k: !head, %v: !head) -> !head {
  %dots = attn.matmul %q, %k transpose_rhs : (!head, !head) -> !scores
  %weights = attn.softmax %dots : !scores
  %out = attn.matmul %weights, %v : (!scores, !head) -> !head
  return %out : !head
}
