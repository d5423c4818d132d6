// The structure of both key loops. test/Numerical checks their results.

// RUN: attn-compile %s --target=sm_80 --emit=nvvm -o - | FileCheck %s --check-prefix=MMA
// RUN: attn-compile %s --target=sm_90a --emit=nvvm --remarks -o %t 2>&1 | FileCheck %s --check-prefix=REMARK
// RUN: FileCheck %s --check-prefix=WGMMA < %t
// RUN: attn-opt %t -o /dev/null
// RUN: attn-compile %s --target=sm_90a --emit=ptx -o - \
// RUN:   | FileCheck %s --check-prefix=PTX --implicit-check-not=.func

// RUN: not attn-compile %s --target=sm_86 --schedule=key_tile=256,stages=4 -o %t.so 2>&1 | FileCheck %s --check-prefix=MEMORY
// RUN: not attn-compile %s --target=sm_80 --schedule=key_loop=wgmma -o %t.so 2>&1 | FileCheck %s --check-prefix=CHIP
// RUN: not attn-compile %s --target=sm_90a --schedule=stages=1 -o %t.so 2>&1 | FileCheck %s --check-prefix=STAGES
// RUN: not attn-compile %s -o %t.ptx 2>&1 | FileCheck %s --check-prefix=CPU

!heads = tensor<2x4x512x64xf16>
!scores = tensor<2x4x512x512xf16>

func.func @causal(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %dots = attn.matmul %q, %k transpose_rhs : (!heads, !heads) -> !scores
  %masked = attn.mask %dots causal top_left : !scores
  %weights = attn.softmax %masked : !scores
  %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
  return %out : !heads
}

!narrow = tensor<64x12xf16>

func.func @narrow(%q: !narrow, %k: !narrow, %v: !narrow) -> !narrow {
  %dots = attn.matmul %q, %k transpose_rhs : (!narrow, !narrow) -> tensor<64x64xf16>
  %weights = attn.softmax %dots : tensor<64x64xf16>
  %out = attn.matmul %weights, %v : (tensor<64x64xf16>, !narrow) -> !narrow
  return %out : !narrow
}

// MMA-LABEL: gpu.func @attn_causal_mma
// MMA:       nvvm.cp.async.shared.global
// MMA:       scf.for
// MMA:         nvvm.cp.async.wait.group 2
// MMA-NEXT:    gpu.barrier
// MMA:         nvvm.ldmatrix
// MMA:         nvvm.mma.sync
// MMA:         gpu.barrier
// The weights never pass through memory.
// MMA-NOT:     llvm.store
// MMA:         math.exp2
// MMA-NOT:     llvm.store
// MMA:         nvvm.mma.sync

// WGMMA-LABEL: gpu.func @attn_causal_wgmma
// WGMMA:       nvvm.setmaxregister decrease
// WGMMA:       nvvm.cp.async.bulk.tensor
// WGMMA:       nvvm.setmaxregister increase
// Softmax lies between the waits for the two products.
// WGMMA:       attn.wgmma_wait 1
// WGMMA-NOT:   attn.wgmma_wait
// WGMMA:       math.exp2
// WGMMA:       attn.wgmma_wait 0
// WGMMA-LABEL: gpu.func @attn_narrow_mma

// REMARK: remark: uses mma.sync rather than wgmma: TMA needs rows that are multiples of 16 bytes

// PTX:       .target sm_90a
// PTX-LABEL: .entry attn_causal_wgmma
// PTX:       .param .align 64 .b8 {{.*}}[128]
// PTX:       wgmma.wait_group.sync.aligned 1
// PTX-NOT:   wgmma.wait_group
// PTX:       ex2.approx.ftz.f32
// PTX:       wgmma.wait_group.sync.aligned 0

// MEMORY: lowering.mlir:{{.*}} cannot run on sm_86: it needs 278528 bytes of shared memory and the chip has 101376
// CHIP: wgmma needs the target sm_90a
// STAGES: overlap needs two stages or more
// CPU: PTX and cubins are for GPUs
