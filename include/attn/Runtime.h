/* The types that every compiled kernel takes and returns. Generated headers
 * carry a copy of this file, so they need nothing else. */
#ifndef ATTN_RUNTIME_H
#define ATTN_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#define ATTN_MAX_RANK 8
/* The largest size of one dimension. Strides and offsets are 64-bit. */
#define ATTN_MAX_SIZE (1 << 29)

typedef enum attn_dtype {
  ATTN_F32 = 1,
  ATTN_F16 = 2,
  ATTN_BF16 = 3,
  ATTN_F64 = 4,
  ATTN_BOOL = 5, /* one byte, which is true unless it is 0 */
  ATTN_I8 = 6,
  ATTN_I16 = 7,
  ATTN_I32 = 8,
  ATTN_I64 = 9,
  ATTN_U8 = 10,
  ATTN_F8E4M3FN = 11,
  ATTN_F8E5M2 = 12
} attn_dtype;

/* A strided view of memory that the caller owns. Strides count elements. */
typedef struct attn_tensor {
  void *data;
  int32_t dtype; /* an attn_dtype */
  int32_t rank;
  int64_t sizes[ATTN_MAX_RANK];
  int64_t strides[ATTN_MAX_RANK];
} attn_tensor;

typedef void (*attn_worker)(void *closure, int32_t index);

/* How a call runs. A null context, or a zero field, means the default. */
typedef struct attn_context {
  /* The most threads to use. Default: OpenMP's own count. */
  int32_t threads;
  /* Calls worker(closure, i) once for each i in [0, count), on any threads,
   * and returns when all have finished. Default: OpenMP. */
  void (*parallel_for)(void *user, int32_t count, attn_worker worker,
                       void *closure);
  /* Temporary memory: on the host for CPU kernels, on the device for GPU
   * kernels. Set both or neither. A null result fails the call. */
  void *(*allocate)(void *user, size_t bytes, size_t alignment);
  void (*release)(void *user, void *memory);
  /* The CUstream of a GPU kernel. Default: the default stream. */
  void *stream;
  /* Passed to the callbacks. */
  void *user;
} attn_context;

typedef enum attn_code {
  ATTN_OK = 0,
  ATTN_INVALID_ARGUMENT = 1,
  ATTN_OUT_OF_MEMORY = 2,
  ATTN_UNSUPPORTED_DEVICE = 3,
  ATTN_DEVICE_ERROR = 4
} attn_code;

typedef struct attn_status {
  int32_t code;      /* an attn_code */
  char message[252]; /* empty on success */
} attn_status;

#endif /* ATTN_RUNTIME_H */
