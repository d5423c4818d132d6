// RUN: attn-opt %s --attn-detach | FileCheck %s --implicit-check-not=attn.

// CHECK: module {
module attributes {attn.target = #attn.target<triple = "x86_64-unknown-linux-gnu", cpu = "x86-64">} {
  // CHECK: cf.assert %arg0, "? keys are too many"
  // CHECK: %[[THREADS:.*]] = arith.constant 16 : index
  // CHECK: return %[[THREADS]]
  func.func @f(%fits: i1, %keys: index) -> index {
    attn.require %fits, "{} keys are too many"(%keys)
    %threads = attn.threads
    return %threads : index
  }
}
