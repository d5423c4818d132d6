// The GPU's library, which has a `scale` too, is linked first.
#include "cpu.h"
#include "time.h"
#include "train.h"

#include <attn/Compiler.h>
#include <time.h>

int main(void) {
  float in = 21, out = 0;
  attn_tensor x = {&in, ATTN_F32, 1, {1}, {1}};
  attn_tensor y = {&out, ATTN_F32, 1, {1}, {1}};
  attn_kernel *kernel = attn_kernel_compile_file("../scale.mlir", NULL);
  int compiles = attn_kernel_error(kernel) == NULL;
  attn_kernel_free(kernel);
  int isNamed = twice(NULL, &x, &y).code == ATTN_OK && time(NULL) > 0;
  out = 0;
  int learns = learn_backward(NULL, &x, &x, &y).code == ATTN_OK && out == 42;
  out = 0;
  return !compiles || !isNamed || !learns ||
         scale(NULL, &x, &y).code != ATTN_OK || out != 42;
}
