// Few queries have fewer scores than their K has elements, so a second product of them is stored on
// purpose. That is no fault, even where its exponentials are summed.
// RUN: attn-opt %s --attn-fuse=require-fusion | FileCheck %s

// CHECK: attn.product {{.*}} weights(%arg3 :
// CHECK: attn.attention
!x = tensor<?x7x16xf32>
!scores = tensor<?x7x7xf32>
func.func @f(%q: !x, %k: !x, %other_q: !x, %other_k: !x, %v: !x) -> !x {
  %0 = attn.matmul %q, %k transpose_rhs : (!x, !x) -> !scores
  %1 = attn.matmul %other_q, %other_k transpose_rhs : (!x, !x) -> !scores
  %first = attn.softmax %0 : !scores
  %second = attn.softmax %1 : !scores
  %difference = arith.subf %first, %second : !scores
  %weights = math.tanh %difference : !scores
  %out = attn.matmul %weights, %v : (!scores, !x) -> !x
  return %out : !x
}
