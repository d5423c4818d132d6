// RUN: attn-opt %s --attn-pack-weights | FileCheck %s --implicit-check-not='dense<[['

module attributes {attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "x86-64">} {

// A panel has 8 columns here. Both products read one copy, of which word k holds
// element k of each row of the weights, and then zeros.

// CHECK-COUNT-2: attn.product {{.*}} tensor<1x16xf16>) {{.*}} {packed}
// CHECK:     panels: "0x02000000003C004200450000000000000000000000400044004600000000000000000000"
// CHECK-NOT: panels
func.func @f(%x: tensor<?x2xf32>, %y: tensor<?x3xf32>) -> (tensor<?x3xf32>, tensor<?x3xf32>) {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]> : tensor<3x2xf16>
  %0 = attn.product ins(%x : tensor<?x2xf32>) weights(%w : tensor<3x2xf16>)
      outs(%y : tensor<?x3xf32>) {transpose_weights} epilogues {} -> tensor<?x3xf32>
  %1 = attn.product ins(%x : tensor<?x2xf32>) weights(%w : tensor<3x2xf16>)
      outs(%y : tensor<?x3xf32>) {transpose_weights} epilogues {} -> tensor<?x3xf32>
  return %0, %1 : tensor<?x3xf32>, tensor<?x3xf32>
}

}
