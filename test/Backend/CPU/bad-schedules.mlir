// DEFINE: %{refuse} = not attn-compile %s --emit=vector -o - --mtriple=x86_64-linux-gnu --mcpu=haswell
// RUN: %{refuse} --schedule=key_loop=mma 2>&1 | FileCheck %s --check-prefix=LOOP
// RUN: %{refuse} --schedule=register_rows=0 2>&1 | FileCheck %s --check-prefix=ROWS
// RUN: %{refuse} --schedule=decode.register_rows=15 2>&1 | FileCheck %s --check-prefix=ROWS
// RUN: %{refuse} --schedule=stages=3 2>&1 | FileCheck %s --check-prefix=GPU

// LOOP: bad-schedules.mlir:{{[0-9]+:[0-9]+}}: error: a CPU schedule needs key_loop = lanes or dots, not mma
// ROWS: bad-schedules.mlir:{{[0-9]+:[0-9]+}}: error: a CPU schedule needs register_rows from 1 to 14 on this target, not {{0|15}}
// GPU: bad-schedules.mlir:{{[0-9]+:[0-9]+}}: error: a CPU schedule cannot set warps, stages,

!head = tensor<?x64xf32>
!scores = tensor<?x?xf32>

func.func @head(%q: !head, %k: !head, %v: !head) -> !head {
  %dots = attn.matmul %q, %k transpose_rhs : (!head, !head) -> !scores
  %weights = attn.softmax %dots : !scores
  %out = attn.matmul %weights, %v : (!scores, !head) -> !head
  return %out : !head
}
