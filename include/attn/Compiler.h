/* The compiler as a C library: compile a graph into this process, inspect it,
 * run it. Link with -lattn. Any function may be called from several threads at
 * once, on one kernel too, until that kernel is freed. */
#ifndef ATTN_COMPILER_H
#define ATTN_COMPILER_H

#include "attn/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In a parameter's sizes, one that the caller chooses. */
#define ATTN_DYNAMIC (-1)

/* An input or an output of a graph. */
typedef struct attn_parameter {
  const char *name;
  const char *type; /* as the graph spells it, such as tensor<?x64xf32> */
  int32_t dtype;    /* an attn_dtype */
  int32_t rank;
  int64_t sizes[ATTN_MAX_RANK];
  int32_t is_scalar; /* an input of rank 0 that is always in host memory */
  int32_t is_saved;  /* a forward pass's output that its backward pass takes */
} attn_parameter;

typedef struct attn_signature {
  const char *name;
  size_t input_count;
  const attn_parameter *inputs;
  size_t output_count;
  const attn_parameter *outputs;
} attn_signature;

/* The outcome of a compile, good or bad. It owns every string and struct that
 * the functions below return for it. */
typedef struct attn_kernel attn_kernel;

/* Compiles `size` bytes of a graph. Neither function returns null.
 *
 * `options` is null, or a list that ends with null. Each is one of
 * "entry=NAME", "target=NAME", "mcpu=NAME", "schedule=FIELDS", "feed=NAME",
 * "weights=FILE", "gradient=PART", "wrt=NAME", "of=NAME", "require-fusion" and
 * "remarks", which mean what attn-compile's flags do, or "cache=FOLDER". The
 * folder holds at most $ATTNC_CACHE_SIZE bytes. With "weights=", a graph's file
 * is not kept in memory, and attn_kernel_ir and attn_kernel_explain read it
 * again. */
attn_kernel *attn_kernel_compile(const char *graph, size_t size,
                                 const char *const *options);
attn_kernel *attn_kernel_compile_file(const char *path,
                                      const char *const *options);

/* Why the compile failed, with places in the graph. Null if it succeeded. */
const char *attn_kernel_error(const attn_kernel *kernel);

/* The compile's warnings and remarks. Empty if there were none. */
const char *attn_kernel_diagnostics(const attn_kernel *kernel);

/* Null if the compile failed. */
const attn_signature *attn_kernel_signature(const attn_kernel *kernel);

/* Sets `*text` to the kernel at a stage: "graph", "fused", "tiled", "vector",
 * "llvm", "asm" or "ptx"; or to "dot", its picture for Graphviz. The first
 * request for a stage compiles up to it. */
attn_status attn_kernel_ir(const attn_kernel *kernel, const char *stage,
                           const char **text);

/* Sets `*text` to what fuses, what does not and why, and what one call costs.
 * `inputs` is null, or gives shapes and integer scalars as attn-compile's
 * --inputs does: "q=2x8x512x64,window=128". */
attn_status attn_kernel_explain(const attn_kernel *kernel, const char *inputs,
                                const char **text);

/* Checks the inputs and describes dense outputs, all but their data. */
attn_status attn_kernel_shapes(const attn_kernel *kernel,
                               const attn_tensor *inputs, size_t input_count,
                               attn_tensor *outputs, size_t output_count);

/* Runs the graph. `context` may be null. An output that overlaps any other
 * tensor is an error, except that a cache's output may begin with its input. */
attn_status attn_kernel_run(const attn_kernel *kernel,
                            const attn_context *context,
                            const attn_tensor *inputs, size_t input_count,
                            const attn_tensor *outputs, size_t output_count);

/* On a GPU, waits for the checks of data that were queued on the context's
 * stream, and reports and clears the first that failed. attn_kernel_run does so
 * itself, unless it is being captured: call this after replaying a CUDA graph.
 */
attn_status attn_kernel_status(const attn_kernel *kernel,
                               const attn_context *context);

/* `kernel` may be null. */
void attn_kernel_free(attn_kernel *kernel);

#ifdef __cplusplus
}
#endif

#endif /* ATTN_COMPILER_H */
