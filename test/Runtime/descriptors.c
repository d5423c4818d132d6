// Each fault in an argument gives a status and a message.
// RUN: %build
// RUN: %t/test | FileCheck %s --match-full-lines

#include "problem.h"

#define TRY(change)                                                            \
  do {                                                                         \
    problem p = make_problem(3, 2);                                            \
    change;                                                                    \
    report(solve(NULL, &p));                                                   \
  } while (0)

static void faults(void) {
  // CHECK: status 1: input 'a' has dtype f64; expected f32
  TRY(p.a.dtype = ATTN_F64);
  // CHECK-NEXT: status 1: input 'a' has the unknown dtype 0; expected f32
  TRY(p.a.dtype = 0);
  // CHECK-NEXT: status 1: input 'b' has shape [3]; expected [?, 4]
  TRY(p.b.rank = 1);
  // CHECK-NEXT: status 1: input 'b' has rank 99; expected 2
  TRY(p.b.rank = 99);
  // CHECK-NEXT: status 1: input 'b' has shape [3, 5]; expected [?, 4]
  TRY(p.b.sizes[1] = 5);
  // CHECK-NEXT: status 1: input 'a' has size -1 in dimension 0; {{.*}}
  TRY(p.a.sizes[0] = -1);
  // CHECK-NEXT: status 1: input 'a' has size 536870913 in dimension 0; {{.*}}
  TRY(p.a.sizes[0] = ATTN_MAX_SIZE + 1);
  // CHECK-NEXT: status 1: a has 3 rows but b has 2
  TRY(p.b.sizes[0] = 2);
  // CHECK-NEXT: status 1: input 'factor' has null data
  TRY(p.factor.data = NULL);
  // CHECK-NEXT: status 1: the data of input 'a' is not aligned {{.*}}
  TRY(p.a.data = (char *)p.a.data + 2);
  // CHECK-NEXT: status 1: output 'sum' has shape [2, 4]; expected [3, 4]
  TRY(p.sum.sizes[0] = 2);
  // CHECK-NEXT: status 1: output 'sum' has stride 0 in dimension 0, {{.*}}
  TRY(p.sum.strides[0] = 0);
  // CHECK-NEXT: status 1: input 'a' has dtype i8; expected f32
  TRY((p.a.dtype = ATTN_I8, p.b.dtype = ATTN_I16));
}

int main(void) {
  faults();
  problem p = make_problem(3, 2);
  // CHECK-NEXT: status 1: input 'b' is null
  report(scaled_sum(NULL, &p.a, NULL, &p.factor, &p.sum));
  // CHECK-NEXT: status 1: output 'sum' is null
  report(scaled_sum_shapes(&p.a, &p.b, &p.factor, NULL));
  // CHECK-NEXT: untouched
  puts(judge(&p));

  // Shapes need no tensor's data, and leave the output's alone.
  // CHECK-NEXT: status 0:
  // CHECK-NEXT: dtype 1, rank 2, sizes 3 4, strides 4 1, same data 1
  attn_tensor sum = {&p, 0, 0, {0}, {0}};
  p.a.data = p.b.data = NULL;
  report(scaled_sum_shapes(&p.a, &p.b, &p.factor, &sum));
  printf("dtype %d, rank %d, sizes %d %d, strides %d %d, same data %d\n",
         sum.dtype, sum.rank, (int)sum.sizes[0], (int)sum.sizes[1],
         (int)sum.strides[0], (int)sum.strides[1], sum.data == &p);

  // An empty tensor needs no data.
  // CHECK-NEXT: status 0:
  p = make_problem(0, 2);
  p.a.data = p.b.data = p.sum.data = NULL;
  report(solve(NULL, &p));
  return 0;
}
