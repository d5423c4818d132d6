// RUN: attn-opt %s | attn-opt --emit-bytecode | attn-opt | FileCheck %s

!s = tensor<?x8x?x?xf32>

// CHECK-LABEL: @products
func.func @products(%q: tensor<?x8x?x64xbf16>, %k: tensor<?x2x?x64xbf16>,
                    %v: tensor<?x32xbf16>) -> tensor<?x8x?x32xbf16> {
  // CHECK: attn.matmul %arg0, %arg1 transpose_rhs grouped :
  %s = attn.matmul %q, %k grouped transpose_rhs
      : (tensor<?x8x?x64xbf16>, tensor<?x2x?x64xbf16>) -> !s
  // CHECK: attn.matmul %0, %arg2 : (tensor<?x8x?x?xf32>, tensor<?x32xbf16>)
  %o = attn.matmul %s, %v : (!s, tensor<?x32xbf16>) -> tensor<?x8x?x32xbf16>
  return %o : tensor<?x8x?x32xbf16>
}

// CHECK-LABEL: @scores
func.func @scores(%s: !s, %f: f32, %n: index, %keep: tensor<?x1x1x?xi1>,
                  %bias: tensor<?x?xf16>, %sinks: tensor<8xf32>) -> !s {
  // CHECK: attn.scale %arg0 by 0.088388347648318{{[0-9]*}} : tensor
  %0 = attn.scale %s by 0.08838834764831845 : !s
  // CHECK: attn.scale %0 by %arg1 : tensor
  %1 = attn.scale %0 by %f : !s
  // CHECK: attn.mask %1 causal top_left : tensor
  %2 = attn.mask %1 causal top_left : !s
  // CHECK: attn.mask %2 causal bottom_right : tensor
  %3 = attn.mask %2 causal bottom_right : !s
  // CHECK: attn.mask %3 causal offset %arg2 : tensor
  %4 = attn.mask %3 causal offset %n : !s
  // CHECK: attn.mask %4 where %arg3 : tensor<?x8x?x?xf32>, tensor<?x1x1x?xi1>
  %5 = attn.mask %4 where %keep : !s, tensor<?x1x1x?xi1>
  // CHECK: attn.mask %5 add %arg4 : tensor<?x8x?x?xf32>, tensor<?x?xf16>
  %6 = attn.mask %5 add %bias : !s, tensor<?x?xf16>
  // CHECK: attn.softmax %6 sink %arg5 : tensor<?x8x?x?xf32>, tensor<8xf32>
  %7 = attn.softmax %6 sink %sinks : !s, tensor<8xf32>
  return %7 : !s
}
