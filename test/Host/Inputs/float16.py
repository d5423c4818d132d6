"""Checks each library built from float16.mlir on every 16-bit value."""

import sys

import numpy as np

from harness.arrays import load, store
from harness.calls import Call
from harness.devices import Host

BITS = np.arange(1 << 16, dtype=np.uint16)
HALVES, BRAINS = BITS.view(np.float16), BITS


def run(library, entry, inputs, results):
    device = Host()
    with device.scope():
        return [load(output) for output in Call(device, library, entry, inputs, results).run()]


def rounded(values, dtype):
    return np.where(np.isnan(values), np.nan, load(store(values, dtype)))


def same(actual, expected):
    # x86's own instruction for bf16 flushes subnormal numbers to zero.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=np.finfo(np.float32).tiny)


def around_ties():
    """Each 16-bit value, each midpoint between two, and the neighbours of all."""
    values = [load(HALVES).astype(np.float32), load(BRAINS)]
    points = np.concatenate([*values, *(v[1:] / 2 + v[:-1] / 2 for v in values)])
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def check(library):
    half, brain = run(library, "widen", [HALVES, BRAINS], 2)
    same(half, HALVES)
    same(brain, load(BRAINS))

    singles = around_ties()
    narrowed = run(library, "narrow", [singles, singles.astype(np.float64)], 4)
    for actual, dtype in zip(narrowed, ["f16", "bf16"] * 2, strict=True):
        same(actual, rounded(singles, dtype))

    squares = run(library, "square", [HALVES, BRAINS], 2)
    same(squares[0], rounded(half * half, "f16"))
    same(squares[1], rounded(brain * brain, "bf16"))


with np.errstate(all="ignore"):
    for path in sys.argv[1:]:
        check(path)
