#include "gpu.h"

#include <stdio.h>

int main(void) {
  attn_tensor empty = {NULL, ATTN_F32, 1, {0}, {1}};
  attn_status status = scale(NULL, &empty, &empty);
  printf("code %d %s\n", status.code, status.message);
}
