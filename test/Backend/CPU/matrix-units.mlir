// AMX and BFMMLA are chosen where they are, and LLVM keeps their sums in registers.

// DEFINE: %{x86} = attn-compile - -o - --mtriple=x86_64-linux-gnu
// DEFINE: %{arm} = attn-compile - -o - --mtriple=aarch64-linux-gnu

// RUN: sed s/TYPE/bf16/ %s | %{x86} --emit=asm --mcpu=sapphirerapids \
// RUN:   | FileCheck %s --check-prefix=AMX --implicit-check-not='tmm{{.*}}(%%rsp' \
// RUN:       --implicit-check-not='(%%rsp{{.*}}tmm' --implicit-check-not=vdpbf16ps
// RUN: sed s/TYPE/f16/ %s | %{x86} --emit=vector --mcpu=graniterapids | FileCheck %s --check-prefix=F16
// RUN: sed s/TYPE/f16/ %s | %{x86} --emit=vector --mcpu=sapphirerapids | FileCheck %s --check-prefix=NONE
// RUN: sed s/TYPE/bf16/ %s | attn-opt --attn-to-upstream='mtriple=x86_64-linux-gnu mcpu=sapphirerapids' \
// RUN:   | FileCheck %s --check-prefix=NONE
// RUN: sed s/TYPE/bf16/ %s | %{arm} --emit=vector --mcpu=neoverse-v2 | FileCheck %s --check-prefix=ARM
// f32 takes tiles only where the schedule asks, and three products for each of bf16's.
// RUN: sed s/TYPE/f32/ %s | %{x86} --emit=vector --mcpu=sapphirerapids | FileCheck %s --check-prefix=NONE
// RUN: sed s/TYPE/f32/ %s | %{x86} --emit=vector --mcpu=sapphirerapids --schedule=bf16_parts=true \
// RUN:   | FileCheck %s --check-prefix=PARTS

// PARTS-COUNT-12: amx.tile_mulf {{.*}} !amx.tile<16x32xbf16>, !amx.tile<16x32xbf16>
// PARTS-NEXT:     scf.yield

// The host asks, and only a task of its own configures the tiles.
// AMX-LABEL: head.body:
// AMX-NOT:   ldtilecfg
// AMX:       call{{.*}} attn_rt_request_tiles
// AMX-NOT:   ldtilecfg
// AMX:       .thunk:
// AMX:       ldtilecfg
// AMX-COUNT-4: tilezero
// AMX-COUNT-4: tdpbf16ps
// AMX-COUNT-4: tilestored
// AMX:       tilerelease
// The next task is for a refusal.
// AMX:       .thunk:
// AMX-NOT:   {{ldtilecfg|tilerelease|tmm}}
// AMX:       vfmadd
// AMX-NOT:   {{ldtilecfg|tilerelease|tmm}}

// F16: llvm.call @attn_rt_request_tiles(%c1_i32
// F16: amx.tile_mulf {{.*}} !amx.tile<16x32xf16>, !amx.tile<16x32xf16>, !amx.tile<16x16xf32>

// NONE-NOT: {{amx\.|request_tiles}}
// NONE:     math.fma
// NONE-NOT: {{amx\.|request_tiles}}

// ARM:          :16 = scf.for {{.*}} to %c32{{(_[0-9]+)?}} step %c2
// ARM-COUNT-16: arm_neon.intr.bfmmla
// ARM-NEXT:     scf.yield

!head = tensor<?x64xTYPE>
!scores = tensor<?x?xf32>

func.func @head(%q: !head, %k: !head, %v: !head) -> !head {
  %dots = attn.matmul %q, %k transpose_rhs : (!head, !head) -> !scores
  %weights = attn.softmax %dots : !scores
  %out = attn.matmul %weights, %v : (!scores, !head) -> !head
  return %out : !head
}
