# 32,768 tokens train in under 500 MiB, with dropout.
# UNSUPPORTED: sanitizers
# RUN: rm -rf %t && mkdir %t && cd %t && %python %s

import resource
import subprocess
from pathlib import Path

import numpy as np

from harness import ops
from harness.builder import argument, constant, write

q, k, v = inputs = [argument(name, "?x8xf32") for name in "qkv"]
weights = ops.softmax(ops.causal(ops.dots(q, k), "top_left"))
output = ops.matmul(ops.dropout(weights, 0.1, constant(7, "i64")), v)
Path("graph.mlir").write_text(write("f", inputs, [output]))
q, k, v, do = arrays = np.random.default_rng(0).standard_normal((4, 32_768, 8), np.float32)
for number, array in enumerate(arrays):
    np.save(f"{number}.npy", array)

files = [f"{number}.npy" for number in range(4)]
subprocess.run(["attn-run", "graph.mlir", "--gradient", "-i", *files, "-o", "."], check=True)
mebibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
assert mebibytes < 500, mebibytes

# The output is linear in V, and the scores in Q and in K. So these sums agree for any pattern of
# dropout, but only if both passes have the same one and no tile is lost.
o, dq, dk, dv = (np.load(f"{name}.npy").astype(float) for name in ("out0", "d_q", "d_k", "d_v"))
np.testing.assert_allclose((dv * v).sum(0), (do * o).sum(0), atol=1e-2)
np.testing.assert_allclose((dq * q).sum(0), (dk * k).sum(0), atol=1e-2)
assert np.abs(dq).mean() > 0.01
