// Stored fp8 numbers reach the tensor cores only if the schedule says so, and if the scales allow.

// RUN: attn-compile %s --target=sm_90a --entry=by_rows --emit=ptx -o - | FileCheck %s --check-prefix=WIDE
// RUN: attn-compile %s --target=sm_90a --entry=by_rows --emit=ptx -o - --schedule=fp8=true \
// RUN:   | FileCheck %s --check-prefix=BYTES
// RUN: attn-compile %s --target=sm_90a --entry=by_32 --emit=ptx -o - --schedule=fp8=true \
// RUN:   | FileCheck %s --check-prefix=WIDE
// RUN: attn-compile %s --target=sm_90a --entry=viewed --emit=ptx -o - --schedule=fp8=true \
// RUN:   | FileCheck %s --check-prefix=BYTES

// WIDE-NOT: k32
// WIDE: wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16
// WIDE-NOT: k32

// BYTES-NOT: k16
// BYTES: wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e5m2
// BYTES-NOT: k16

!x = tensor<128x64xf8E4M3FN>
!w = tensor<128x64xf8E5M2>
!wide = tensor<128x64xbf16>

func.func @by_rows(%x: !x, %w: !w, %s: tensor<128x1xf32>) -> tensor<128x128xbf16> {
  %a = attn.dequantize f8E4M3FN %x scale %s block [0] : (!x, tensor<128x1xf32>) -> !wide
  %b = attn.dequantize f8E5M2 %w scale %s block [0] : (!w, tensor<128x1xf32>) -> !wide
  %y = attn.linear %a, %b : (!wide, !wide) -> tensor<128x128xbf16>
  return %y : tensor<128x128xbf16>
}

func.func @by_32(%x: !x, %w: !w, %s: tensor<128x2xf32>) -> tensor<128x128xbf16> {
  %a = attn.dequantize f8E4M3FN %x scale %s block [32] : (!x, tensor<128x2xf32>) -> !wide
  %b = attn.dequantize f8E5M2 %w scale %s block [32] : (!w, tensor<128x2xf32>) -> !wide
  %y = attn.linear %a, %b : (!wide, !wide) -> tensor<128x128xbf16>
  return %y : tensor<128x128xbf16>
}

// Blocks of 128 channels, as PyTorch code spells them.
!flat = tensor<128x256xf8E4M3FN>
!blocks = tensor<128x2x128xf8E4M3FN>
!floats = tensor<128x2x128xbf16>
!deep = tensor<128x256xbf16>
#all = affine_map<(i, j, k) -> (i, j, k)>
#block = affine_map<(i, j, k) -> (i, j)>

func.func @viewed(%x: !flat, %w: tensor<128x256xf8E5M2>, %s: tensor<128x2xbf16>)
    -> tensor<128x128xbf16> {
  %blocks = tensor.expand_shape %x [[0], [1, 2]] output_shape [128, 2, 128] : !flat into !blocks
  %empty = tensor.empty() : !floats
  %scaled = linalg.generic {indexing_maps = [#all, #block, #all],
                            iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%blocks, %s : !blocks, tensor<128x2xbf16>) outs(%empty : !floats) {
  ^bb0(%number: f8E4M3FN, %scale: bf16, %out: bf16):
    %wide = arith.extf %number : f8E4M3FN to bf16
    %product = arith.mulf %wide, %scale : bf16
    linalg.yield %product : bf16
  } -> !floats
  %a = tensor.collapse_shape %scaled [[0], [1, 2]] : !floats into !deep
  %b = attn.dequantize f8E5M2 %w scale %s block [128]
      : (tensor<128x256xf8E5M2>, tensor<128x2xbf16>) -> !deep
  %y = attn.linear %a, %b : (!deep, !deep) -> tensor<128x128xbf16>
  return %y : tensor<128x128xbf16>
}
