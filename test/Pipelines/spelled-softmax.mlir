// require-fusion judges a softmax however it is spelled.

// RUN: attn-opt %s --split-input-file --verify-diagnostics --attn-to-fused=require-fusion -o /dev/null

// TOSA fuses in someone else's module once it is raised, and only then.
// DEFINE: %{opt} = %preload mlir-opt --load-dialect-plugin=%{build}/lib/AttnPlugin.so %S/../Frontend/Raise/Inputs/tosa.mlir
// RUN: not %{opt} --pass-pipeline='builtin.module(attn-to-upstream{require-fusion})' 2>&1 \
// RUN:   | FileCheck %s --check-prefix=TOSA
// TOSA: tosa.mlir:{{[0-9]+:[0-9]+}}: error: a score matrix would be stored: {{.*}} run attn-raise first
// RUN: %{opt} --pass-pipeline='builtin.module(attn-raise,attn-to-upstream{require-fusion})' -o /dev/null
// RUN: attn-opt %S/../Frontend/Raise/Inputs/tosa.mlir --attn-raise \
// RUN:   | FileCheck %s --check-prefix=RAISED --implicit-check-not=tosa.
// RAISED-COUNT-2: attn.softmax

!x = tensor<32x8xf32>
!s = tensor<32x32xf32>
func.func @transposed(%q: !x, %k: !x, %v: tensor<8x32xf32>) -> tensor<8x32xf32> {
  %dots = attn.matmul %k, %q transpose_rhs : (!x, !x) -> !s
  // expected-error @below {{a score matrix would be stored}}
  %powers = math.exp2 %dots : !s
  %epsilon = arith.constant dense<1.0e-6> : tensor<32xf32>
  %sums = linalg.reduce { arith.addf } ins(%powers : !s) outs(%epsilon : tensor<32xf32>) dimensions = [0]
  %wide = linalg.broadcast ins(%sums : tensor<32xf32>) outs(%dots : !s) dimensions = [0]
  %weights = arith.divf %powers, %wide : !s
  %out = attn.matmul %v, %weights : (tensor<8x32xf32>, !s) -> tensor<8x32xf32>
  return %out : tensor<8x32xf32>
}

// -----

!x = tensor<32x8xf32>
!s = tensor<32x32xf32>
func.func @returned(%q: !x, %k: !x) -> !s {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %powers = math.exp2 %dots : !s
  %epsilon = arith.constant dense<1.0e-6> : tensor<32xf32>
  %sums = linalg.reduce { arith.addf } ins(%powers : !s) outs(%epsilon : tensor<32xf32>) dimensions = [0]
  %wide = linalg.broadcast ins(%sums : tensor<32xf32>) outs(%dots : !s) dimensions = [0]
  %weights = arith.divf %powers, %wide : !s
  return %weights : !s
}

// -----

!x = tensor<32x32xf32>
func.func @swish(%x: !x, %up: !x, %down: !x) -> !x {
  %hidden = attn.matmul %x, %up : (!x, !x) -> !x
  %negated = arith.negf %hidden : !x
  %powers = math.exp %negated : !x
  %one = arith.constant dense<1.0> : !x
  %divisor = arith.addf %powers, %one : !x
  %active = arith.divf %hidden, %divisor : !x
  %out = attn.matmul %active, %down : (!x, !x) -> !x
  return %out : !x
}
