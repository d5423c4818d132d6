// RUN: attn-opt %s --attn-set-target=target=sm_90a | FileCheck %s --check-prefix=GPU
// GPU: module attributes {attn.target = #attn.target<triple = "{{.+}}", cpu = "{{.+}}", gpu = "sm_90a">}

// RUN: attn-opt %s --attn-set-target='mtriple=aarch64-linux-gnu mcpu=neoverse-n1' | FileCheck %s
// CHECK: #attn.target<triple = "aarch64-unknown-linux-gnu", cpu = "neoverse-n1">

// RUN: not attn-opt %s --attn-set-target=target=sm_1 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: error: {{.*}}sm_1

module {}
