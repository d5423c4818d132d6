// A kernel for a newer CPU returns a status rather than crash.
// REQUIRES: x86_64, qemu-x86_64
// RUN: rm -rf %t && mkdir %t && cd %t
// RUN: attn-compile %S/Inputs/kernel.mlir --mcpu=x86-64-v3 -o kernel.o
// RUN: clang -I. -I%S/Inputs %s kernel.o -lgomp -o avx2
// RUN: attn-compile %S/Inputs/kernel.mlir --mcpu=x86-64-v4 -o kernel.o
// RUN: clang -I. -I%S/Inputs %s kernel.o -lgomp -o avx512
// RUN: attn-compile %S/Inputs/kernel.mlir --mcpu=bdver2 -o kernel.o
// RUN: clang -I. -I%S/Inputs %s kernel.o -lgomp -o amd

// RUN: qemu-x86_64 -cpu Haswell avx2 | FileCheck %s --check-prefix=RUNS
// RUNS: status 0:
// RUNS-NEXT: right

// RUN: qemu-x86_64 -cpu Haswell avx512 | FileCheck %s -DFEATURE=avx512f
// RUN: qemu-x86_64 -cpu Nehalem avx512 | FileCheck %s -DFEATURE=avx
// RUN: qemu-x86_64 -cpu Haswell,+sse4a amd | FileCheck %s -DFEATURE=xop
// RUN: qemu-x86_64 -cpu Haswell,-movbe avx2 | FileCheck %s -DFEATURE=movbe
// CHECK: status 3: the kernel uses [[FEATURE]], which this CPU lacks
// CHECK-NEXT: untouched

#include "problem.h"

int main(void) {
  problem p = make_problem(100, 2);
  report(solve(NULL, &p));
  puts(judge(&p));
  return 0;
}
