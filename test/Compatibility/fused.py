# A retention layer that version 1 fused still opens, and gives what its graph gives today.
# RUN: attn-opt %S/Inputs/fused-1.mlir --attn-convert-foreign -o %t.text
# RUN: attn-opt %S/Inputs/fused-1.mlirbc --attn-convert-foreign | diff - %t.text
# RUN: attn-opt %S/Inputs/fused-1.mlirbc | FileCheck %s --implicit-check-not=attn.retention
# CHECK: attn.product
# CHECK: attn.linear_attention
# RUN: attn-opt %t.text --emit-bytecode | attn-opt | diff - %t.text

# RUN: attn-compile %S/Inputs/fused-1.mlirbc -o %t.stored.so
# RUN: attn-compile %S/../../examples/retention_layer.mlir -o %t.fresh.so
# RUN: env PYTHONPATH=%root/tools %python %s %t.stored.so %t.fresh.so

import sys

import numpy as np

from harness.calls import Call
from harness.devices import Host

rng = np.random.default_rng(0)
weights = [(256, 256), (256, 256), (512, 256), (512, 256), (512,), (512,), (256, 512)]
x, state, *rest = (
    rng.standard_normal(shape, np.float32) / 8
    for shape in [(2, 37, 256), (2, 4, 64, 128), *weights]
)
stored, fresh = (
    Call(Host(), library, "retention_layer", [x, state, np.array(5), *rest], 2).run()
    for library in sys.argv[1:]
)
for old, new in zip(stored, fresh, strict=True):
    np.testing.assert_allclose(old, new, atol=1e-5, equal_nan=False)
