# f32 on an emulated AMX keeps the accuracy of f32, also for numbers that have no bf16 parts.
# REQUIRES: avx2, clang-22
# UNSUPPORTED: amx_tile
# RUN: rm -rf %t && mkdir %t && cd %t && %python %s | FileCheck %s
# CHECK: {{[1-9][0-9]*}} products of tiles

from pathlib import Path

import numerical
import numpy as np

from harness.calls import Call
from harness.catalog import VARIANTS
from harness.graphs import sdpa
from harness.oracle import require_accurate

CAUSAL = VARIANTS["causal"]
graph = sdpa("causal", "f32", 40, 72)
device, flags, _ = numerical.open_target("amx", Path())
library = str(Path("kernel.so").resolve())
numerical.build("amx", graph, library, [*flags, "--schedule=bf16_parts=true,key_tile=48"])

rng = np.random.default_rng(0)
q, k, v = (rng.standard_normal((1, 1, 77, width), np.float32) for width in (40, 40, 72))


def run(*inputs):
    with device.scope():
        return Call(device, library, graph.entry, inputs, 1, False).run()[0].copy()


def check(*inputs):
    """Each column is held to its own size."""
    named = dict(zip("qkv", inputs, strict=True))
    exact, unfused = (CAUSAL.evaluate(named, flag).output for flag in (True, False))
    for column in zip(*(a[0, 0].T for a in (run(*inputs), exact, unfused)), strict=True):
        require_accurate(*column)


def powers(exponents, count):
    return np.exp2(np.resize(exponents, count)).astype(np.float32)


check(q, k, v)
# Channels on both sides of the range that is split, and next to the ends of f32.
channels = powers([0, 39, -39, 60, -60, 115, -115], 40)
check(q * channels, k / channels, v * powers([0, 39, -39, 120, -120], 72))
# Copies of the last key fill its register tile, and must not outweigh it.
check(np.full_like(q, -(2.0**60)), np.full_like(k, 2.0**-56), v)

# What a row cannot see changes none of its bits, and an infinity that it sees stays one.
plain = run(q, k, v)
for extreme in (1e30, 1e-30, np.inf, np.nan):
    keys, values = k.copy(), v.copy()
    keys[0, 0, 70, 3] = values[0, 0, 60, 5] = extreme
    result = run(q, keys, values)
    assert result[0, 0, :60].tobytes() == plain[0, 0, :60].tobytes(), extreme
    assert np.array_equal(result[0, 0, :70, 6:], plain[0, 0, :70, 6:]), extreme
    if not np.isfinite(extreme):
        np.testing.assert_array_equal(result[0, 0, 60:70, 5], extreme)
