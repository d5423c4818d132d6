// A decoding step of a layer is one parallel region, with one thread's bits.
// RUN: rm -rf %t && mkdir %t
// RUN: attn-compile %S/../../examples/llama.mlir -o %t/llama.o
// RUN: clang -I%t %s %t/llama.o -Wl,--wrap=GOMP_parallel -lgomp -lm -o %t/test
// RUN: %t/test | FileCheck %s --match-full-lines

#include "llama.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int regions;

void __real_GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
void __wrap_GOMP_parallel(void (*body)(void *), void *data, unsigned threads,
                          unsigned flags) {
  ++regions;
  __real_GOMP_parallel(body, data, threads, flags);
}

static attn_tensor sample(attn_tensor tensor) {
  int64_t count = 1;
  for (int axis = tensor.rank; axis-- > 0; count *= tensor.sizes[axis])
    tensor.strides[axis] = count;
  float *data = tensor.data = malloc(count * sizeof(float));
  for (int64_t i = 0; i < count; ++i)
    data[i] = (float)(rand() % 201 - 100) / 1000;
  return tensor;
}

#define SAMPLE(rank, ...)                                                      \
  sample((attn_tensor){NULL, ATTN_F32, rank, {__VA_ARGS__}})

static const void *step(int threads) {
  srand(0);
  int64_t position = 2500;
  attn_tensor x = SAMPLE(3, 1, 1, 512), out = SAMPLE(3, 1, 1, 512),
              wq = SAMPLE(2, 512, 512), wo = SAMPLE(2, 512, 512),
              wk = SAMPLE(2, 128, 512), wv = SAMPLE(2, 128, 512),
              keys = SAMPLE(4, 1, 2, 3000, 64),
              values = SAMPLE(4, 1, 2, 3000, 64), past = {&position, ATTN_I64};
  regions = 0;
  attn_status status =
      llama(&(attn_context){.threads = threads}, &x, &wq, &wk, &wv, &wo, &keys,
            &values, &past, &out, &keys, &values);
  printf("status %d, %d regions\n", status.code, regions);
  return out.data;
}

int main(void) {
  // CHECK: status 0, 0 regions
  const void *alone = step(1);
  // CHECK-NEXT: status 0, 1 regions
  // CHECK-NEXT: the same
  puts(memcmp(alone, step(3), 512 * sizeof(float)) ? "other" : "the same");
  return 0;
}
