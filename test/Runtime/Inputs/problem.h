/* Arguments for the kernel in kernel.mlir, and a check of its result. */
#include "kernel.h"

#include <stdio.h>
#include <stdlib.h>

/* Enough for each parallel loop to have several tasks. */
#define MANY_ROWS 50000

typedef struct problem {
  attn_tensor a, b, factor, sum;
} problem;

static inline attn_tensor matrix(int64_t rows, float step) {
  attn_tensor tensor = {NULL, ATTN_F32, 2, {rows, 4}, {4, 1}};
  float *data = tensor.data = malloc((rows * 4 + 1) * sizeof(float));
  for (int64_t i = 0; i < rows * 4; ++i)
    data[i] = step * (float)i;
  return tensor;
}

static inline problem make_problem(int64_t rows, float factor) {
  problem p = {matrix(rows, 1), matrix(rows, 2), matrix(0, 0), matrix(rows, 0)};
  p.factor.rank = 0;
  *(float *)p.factor.data = factor;
  return p;
}

static inline attn_status solve(const attn_context *context, const problem *p) {
  return scaled_sum(context, &p->a, &p->b, &p->factor, &p->sum);
}

/* "right", "untouched" or "wrong". */
static inline const char *judge(const problem *p) {
  const float *sum = p->sum.data;
  float factor = *(float *)p->factor.data;
  int right = 1, untouched = 1;
  for (int64_t i = 0; i < p->sum.sizes[0] * 4; ++i) {
    right &= sum[i] == 3 * (float)i * factor;
    untouched &= sum[i] == 0;
  }
  return right ? "right" : untouched ? "untouched" : "wrong";
}

static inline void report(attn_status status) {
  printf("status %d: %s\n", status.code, status.message);
}
