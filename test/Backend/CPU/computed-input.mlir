// RUN: attn-opt %s --attn-set-target --attn-lower-cpu --verify-diagnostics

func.func @f(%w: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %none = attn.placeholder() : tensor<8x8xf32>
  // expected-error @+1 {{cannot compute its input on a CPU}}
  %y = attn.product ins(%none : tensor<8x8xf32>) weights(%w : tensor<8x8xf32>)
      outs(%w : tensor<8x8xf32>) epilogues {} loads {
  ^bb0(%row: index, %k: index):
    %one = arith.constant 1.0 : f32
    attn.yield %one : f32
  }, {} -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}
