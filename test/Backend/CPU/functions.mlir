// Elementary functions of a score are vector arithmetic, not library calls.

// RUN: attn-compile %s --emit=vector --require-fusion -o - \
// RUN: | FileCheck %s --implicit-check-not='math.{{(tanh|exp|log|erf|sinh|cosh).*vector}}'
// RUN: %python %S/Inputs/tensors.py %t.safetensors f32 40 70 16 16
// RUN: attn-run %s -i %t.safetensors --check

// CHECK: math.fma {{.*}} : vector

!heads = tensor<?x?x16xf32>
!scores = tensor<?x?x?xf32>

func.func @functions(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs grouped : (!heads, !heads) -> !scores
  %0 = math.tanh %dots : !scores
  %1 = math.exp %0 : !scores
  %2 = math.log1p %1 : !scores
  %3 = math.exp2 %2 : !scores
  %4 = math.log %3 : !scores
  %5 = math.erf %4 : !scores
  %6 = math.cosh %5 : !scores
  %weights = attn.softmax %6 : !scores
  %out = attn.matmul %weights, %v grouped : (!scores, !heads) -> !heads
  return %out : !heads
}
