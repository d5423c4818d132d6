// Conversions to and from 16-bit floats need no compiler support library, and
// round correctly with or without instructions for them.

// DEFINE: %{imports} = --emit=obj -o - | llvm-nm --undefined-only - | FileCheck %s --implicit-check-not=__
// RUN: attn-compile %s --mtriple=x86_64-linux-gnu --mcpu=x86-64 %{imports}
// RUN: attn-compile %s --mtriple=x86_64-linux-gnu --mcpu=x86-64-v3 %{imports}
// RUN: attn-compile %s --mtriple=aarch64-linux-gnu %{imports}
// CHECK: GOMP_parallel

// RUN: attn-compile %s --mcpu=%if x86_64 %{x86-64%} %else %{generic%} -o %t.baseline.so
// RUN: attn-compile %s -o %t.native.so
// RUN: %python %S/Inputs/float16.py %t.baseline.so %t.native.so

!f16 = tensor<?xf16>
!bf16 = tensor<?xbf16>
!f32 = tensor<?xf32>
!f64 = tensor<?xf64>

func.func @widen(%half: !f16, %brain: !bf16) -> (!f32, !f32) {
  %0 = arith.extf %half : !f16 to !f32
  %1 = arith.extf %brain : !bf16 to !f32
  return %0, %1 : !f32, !f32
}

func.func @narrow(%single: !f32, %double: !f64) -> (!f16, !bf16, !f16, !bf16) {
  %0 = arith.truncf %single : !f32 to !f16
  %1 = arith.truncf %single : !f32 to !bf16
  %2 = arith.truncf %double : !f64 to !f16
  %3 = arith.truncf %double : !f64 to !bf16
  return %0, %1, %2, %3 : !f16, !bf16, !f16, !bf16
}

func.func @square(%half: !f16, %brain: !bf16) -> (!f16, !bf16) {
  %0 = arith.mulf %half, %half : !f16
  %1 = arith.mulf %brain, %brain : !bf16
  return %0, %1 : !f16, !bf16
}
