// RUN: %cc %s -o %t
// RUN: %t 2>&1 | FileCheck %s

#include <attn/Compiler.h>

#include <stdio.h>
#include <string.h>

static const char graph[] =
    "func.func @scale(%x: tensor<?x2xf32>, %factor: f32) -> tensor<?x2xf32> {\n"
    "  %y = attn.scale %x by %factor : tensor<?x2xf32>\n"
    "  return %y : tensor<?x2xf32>\n"
    "}\n"
    "func.func @same(%x: tensor<f32>) -> tensor<f32> {\n"
    "  return %x : tensor<f32>\n"
    "}\n"
    "what follows the given size is not read";

static attn_kernel *compile(const char *first, const char *second) {
  const char *options[] = {first, second, NULL};
  return attn_kernel_compile(graph, strstr(graph, "what") - graph, options);
}

static void show(attn_status status) {
  printf("status %d: %s\n", status.code, status.message);
}

static void show_parameter(const attn_parameter *p) {
  printf("%s %s dtype=%d scalar=%d [", p->name, p->type, p->dtype,
         p->is_scalar);
  for (int axis = 0; axis < p->rank; ++axis)
    printf(" %d", (int)p->sizes[axis]);
  printf(" ]\n");
}

static void fails(attn_kernel *kernel) {
  printf("failed: %s\n", attn_kernel_error(kernel));
  attn_kernel_free(kernel);
}

int main(void) {
  attn_kernel *kernel = compile("entry=scale", NULL);
  const attn_signature *signature = attn_kernel_signature(kernel);
  // CHECK: scale: 2 in, 1 out, error 0, diagnostics ''
  printf("%s: %zu in, %zu out, error %d, diagnostics '%s'\n", signature->name,
         signature->input_count, signature->output_count,
         attn_kernel_error(kernel) != NULL, attn_kernel_diagnostics(kernel));
  // CHECK-NEXT: x tensor<?x2xf32> dtype=1 scalar=0 [ -1 2 ]
  // CHECK-NEXT: factor f32 dtype=1 scalar=1 [ ]
  // CHECK-NEXT: out0 tensor<?x2xf32> dtype=1 scalar=0 [ -1 2 ]
  show_parameter(&signature->inputs[0]);
  show_parameter(&signature->inputs[1]);
  show_parameter(&signature->outputs[0]);

  float x[] = {1, 2, 3, 4, 5, 6}, factor = 10, y[6];
  attn_tensor inputs[] = {{x, ATTN_F32, 2, {3, 2}, {1, 3}},
                          {&factor, ATTN_F32, 0, {0}, {0}}};
  attn_tensor output = {y, 0, 0, {0}, {0}};
  // CHECK-NEXT: status 0:
  // CHECK-NEXT: status 0:
  // CHECK-NEXT: 3 rows: 10 40 20 50 30 60
  show(attn_kernel_shapes(kernel, inputs, 2, &output, 1));
  show(attn_kernel_run(kernel, NULL, inputs, 2, &output, 1));
  printf("%d rows: %g %g %g %g %g %g\n", (int)output.sizes[0], y[0], y[1], y[2],
         y[3], y[4], y[5]);

  // CHECK-NEXT: status 1: @scale has 2 inputs and 1 outputs, not 1 and 1
  show(attn_kernel_run(kernel, NULL, inputs, 1, &output, 1));
  // CHECK-NEXT: status 1: input 'x' has dtype f16; expected f32
  inputs[0].dtype = ATTN_F16;
  show(attn_kernel_run(kernel, NULL, inputs, 2, &output, 1));

  const char *first, *text;
  // CHECK-NEXT: status 0:
  // CHECK-NEXT: status 0:
  show(attn_kernel_ir(kernel, "graph", &first));
  show(attn_kernel_ir(kernel, "llvm", &text));
  // CHECK: attn.scale
  // CHECK: define {{.*}} @scale(
  printf("%s%s", first, text);
  // CHECK: status 1: unknown stage 'tiles'; the stages are graph, fused,
  show(attn_kernel_ir(kernel, "tiles", &text));
  // CHECK-NEXT: status 1: PTX and cubins are for GPUs
  show(attn_kernel_ir(kernel, "ptx", &text));
  attn_kernel_free(kernel);
  attn_kernel_free(NULL);

  // CHECK-NEXT: failed: the graph has several functions; {{.*}}: scale, same
  fails(compile(NULL, NULL));
  // CHECK-NEXT: failed: unknown target 'tpu'
  fails(compile("entry=same", "target=tpu"));
  // CHECK-NEXT: failed: unknown option 'remarks=no'; the options are
  fails(compile("remarks=no", NULL));
  // CHECK-NEXT: failed: unknown option 'entry'
  fails(compile("entry", NULL));
  // CHECK-NEXT: failed: cannot read 'missing.mlir': No such file
  fails(attn_kernel_compile_file("missing.mlir", NULL));
  // CHECK-NEXT: failed: the graph is null
  fails(attn_kernel_compile(NULL, 0, NULL));

  kernel = attn_kernel_compile(graph, strlen(graph), NULL);
  // CHECK-NEXT: signature 0
  // CHECK-NEXT: status 1: the kernel did not compile
  // CHECK-NEXT: failed: <graph>:8:1: error: custom op 'what' is unknown
  printf("signature %d\n", attn_kernel_signature(kernel) != NULL);
  show(attn_kernel_run(kernel, NULL, inputs, 2, &output, 1));
  fails(kernel);
  return 0;
}
