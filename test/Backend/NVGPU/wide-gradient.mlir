// A head that only the forward kernels take is not fused if it has gradients.
// RUN: attn-compile %s --target=sm_80 --emit=fused -o - | FileCheck %s --check-prefix=FORWARD
// RUN: attn-compile %s --target=sm_80 --gradient --explain | FileCheck %s

// FORWARD: attn.attention
// CHECK: a GPU kernel takes widths of 1 to 256, and dQ has 320
!x = tensor<?x320xbf16>
!s = tensor<?x?xf32>
func.func @wide(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !s
  %weights = attn.softmax %dots : !s
  %out = attn.matmul %weights, %v : (!s, !x) -> !x
  return %out : !x
}
