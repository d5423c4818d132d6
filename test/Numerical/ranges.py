# Small scores skip the softmax's shift. That must neither overflow nor show in a result.
# RUN: rm -rf %t && mkdir %t && cd %t && %python %s

import itertools
from pathlib import Path

import numpy as np

from harness.calls import Call
from harness.catalog import VARIANTS
from harness.devices import Host
from harness.oracle import require_accurate

TOKENS, WIDTH = 300, 64
causal = VARIANTS["causal"]
graph, library = causal.graph("f32", WIDTH), Path("causal.so").absolute()
graph.compile(library, [])
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, TOKENS, WIDTH), np.float32)


def attend(q, k, v):
    return Call(Host(), str(library), graph.entry, [q, k, v], graph.results, False).run()[0]


# The first half of the keys has scores around one level, and the second around another.
levels = [0, 38, -38, 47, -47, 95, -95, 3e4, -3e4]
q[..., -1] = np.sqrt(WIDTH)
for early, late, size in itertools.product(levels, levels, [1, 1e9, 1e30, 1e-10, 1e-30]):
    k[..., -1] = np.repeat([early, late], TOKENS // 2)
    inputs = {"q": q, "k": k, "v": v * np.float32(size)}
    exact, unfused = (causal.evaluate(inputs, e).output for e in (True, False))
    require_accurate(attend(**inputs), exact, unfused, max(abs(early), abs(late)))

# Equal scores have equal weights, however few digits they have left.
means = v.cumsum(2, np.float64) / np.arange(1, TOKENS + 1)[:, None]
for level in np.outer([1, -1], [1.4e6, 1.5e6, 3e6, 6e6, 1.2e7, 1e15, 1e38]).flat:
    level_keys = np.zeros_like(k)
    level_keys[..., -1] = level / 8
    require_accurate(attend(q, level_keys, v), means, means)

# Later tokens that need a shift change no bit of earlier ones. Some scores lie halfway between
# two powers of two.
k[..., -1] = 0
k[:, :, :50:2] = 0
k[:, :, :50:2, -1] = (np.arange(25) - 12.5) * np.log(2)
before = attend(q, k, v)
for first, changed in itertools.product([37, 200], range(3)):
    inputs = [q.copy(), k.copy(), v.copy()]
    inputs[changed][:, :, first:] *= 1e12
    assert attend(*inputs)[:, :, :first].tobytes() == before[:, :, :first].tobytes()
