# 32,768 tokens, whose scores would take 4 GiB, run in under 500 MiB.
# UNSUPPORTED: sanitizers
# RUN: rm -rf %t && mkdir %t && cd %t && %python %s

import resource
import subprocess
from pathlib import Path

import numpy as np

from harness.catalog import VARIANTS
from harness.oracle import require_accurate

TOKENS = 32_768
causal = VARIANTS["causal"]
Path("graph.mlir").write_text(causal.graph("f32", 64).text)
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, TOKENS, 64), np.float32)
for name, array in {"q": q, "k": k, "v": v}.items():
    np.save(name, array)

subprocess.run(["attn-run", "graph.mlir", "-i", "q.npy", "k.npy", "v.npy", "-o", "."], check=True)
mebibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
assert mebibytes < 500, mebibytes

rows = np.array([0, 1000, 20_000, TOKENS - 1])
at = (0, 0, rows[:, None], np.arange(TOKENS))
part = {"q": q[:, :, rows], "k": k, "v": v}
exact, unfused = (causal.evaluate(part, e, at).output for e in (True, False))
for row, result in enumerate(np.load("out0.npy")[0, 0, rows]):
    require_accurate(result, exact[0, 0, row], unfused[0, 0, row])
