// Version 1 had one attribute for every schedule. Inputs/schedules.mlirbc is this file, as it wrote it.
// RUN: attn-opt %s | FileCheck %s
// RUN: attn-opt %S/Inputs/schedules.mlirbc | FileCheck %s
// RUN: attn-opt %s --emit-bytecode | attn-opt | attn-opt | FileCheck %s

// Each still decides its kernel, and --schedule still changes it.
// DEFINE: %{tile} = attn-compile %S/Inputs/schedules.mlirbc --emit=tiled -o -
// RUN: %{tile} --entry=cpu --schedule=key_tile=20 | FileCheck %s --check-prefix=CPU
// RUN: %{tile} --entry=wgmma --target=sm_90a | FileCheck %s --check-prefix=WGMMA
// RUN: %{tile} --entry=wgmma --target=sm_80 --schedule=key_loop=mma | FileCheck %s --check-prefix=MMA
// CPU: #attn.cpu_schedule<key_loop = lanes, query_tile = 48, key_tile = 20, register_rows = 3>
// WGMMA: #attn.wgmma_schedule<query_tile = 128, key_tile = 48, warps = 8, stages = 2, ping_pong = true, persistent = true>
// MMA: #attn.mma_schedule<query_tile = 128, key_tile = 48, warps = 8, stages = 2>

!x = tensor<512x64xf16>

// CHECK: #attn.cpu_schedule<key_loop = lanes, query_tile = 48, key_tile = 24, register_rows = 3>
func.func @cpu(%q: !x, %k: !x, %v: !x) -> !x {
  %empty = tensor.empty() : !x
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x)
      {schedule = #attn.schedule<key_loop = lanes, query_tile = 48, key_tile = 24, register_rows = 3>} -> !x
  return %out : !x
}

// Fields come in any order, and those of another key loop never had an effect.
// CHECK: #attn.mma_schedule<query_tile = 64, key_tile = 48, cache_mib = 5, warps = 4, stages = 3, tf32 = true>
func.func @mma(%q: !x, %k: !x, %v: !x) -> !x {
  %empty = tensor.empty() : !x
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x)
      {schedule = #attn.schedule<tf32 = true, stages = 3, warps = 4, overlap = true, cache_mib = 5,
                                 key_tile = 48, query_tile = 64, key_loop = mma>} -> !x
  return %out : !x
}

// CHECK: #attn.wgmma_schedule<query_tile = 128, key_tile = 48, warps = 8, stages = 2, ping_pong = true, persistent = true>
func.func @wgmma(%q: !x, %k: !x, %v: !x) -> !x {
  %empty = tensor.empty() : !x
  %out = attn.attention ins(%q, %k, %v : !x, !x, !x) outs(%empty : !x)
      {schedule = #attn.schedule<key_loop = wgmma, query_tile = 128, key_tile = 48, warps = 8, stages = 2,
                                 ping_pong = true, overlap = false, persistent = 1>} -> !x
  return %out : !x
}
