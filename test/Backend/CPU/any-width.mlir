// Widths that are known only at run time, under default and odd schedules. The
// sizes leave a ragged end in every loop.

// DEFINE: %{tensors} = %python %S/Inputs/tensors.py %t.safetensors
// DEFINE: %{check} = attn-run %t.mlir -i %t.safetensors --check

// RUN: sed s/TYPE/f32/ %s > %t.mlir
// RUN: %{tensors} f32 83 149 37 21
// RUN: %{check}
// RUN: %{check} --schedule=query_tile=50,key_tile=7,register_rows=3
// RUN: %{tensors} f32 3 149 80 112
// RUN: %{check}
// RUN: %{check} --schedule=decode.query_tile=7,decode.key_tile=21,decode.register_rows=3

// RUN: sed s/TYPE/bf16/ %s > %t.mlir
// RUN: %{tensors} bf16 83 149 37 21
// RUN: %{check} --schedule=query_tile=48,key_tile=33,register_rows=5
// RUN: %{check} --schedule=key_loop=dots,query_tile=9,register_rows=2

!heads = tensor<?x?x?xTYPE>
!scores = tensor<?x?x?xf32>

func.func @any_width(%q: !heads, %k: !heads, %v: !heads,
    %bias: tensor<?x?xf32>) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs grouped : (!heads, !heads) -> !scores
  %scaled = attn.scale %dots by -0.2 : !scores
  %biased = attn.mask %scaled add %bias : !scores, tensor<?x?xf32>
  %masked = attn.mask %biased causal bottom_right : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v grouped : (!scores, !heads) -> !heads
  return %out : !heads
}
