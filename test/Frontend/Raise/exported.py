"""Runs the modules in exported/ and tosa.mlir, compiled into $FOLDER, against NumPy."""

# Modules that torch-mlir wrote, and TOSA.
# RUN: rm -rf %t && mkdir %t
# RUN: attn-compile --require-fusion %S/Inputs/exported/causal.mlir -o %t/causal.so
# RUN: attn-compile --require-fusion %S/Inputs/exported/grouped.mlir -o %t/grouped.so
# RUN: attn-compile --require-fusion %S/Inputs/exported/softcap.mlir -o %t/softcap.so
# RUN: attn-compile --require-fusion %S/Inputs/tosa.mlir -o %t/tosa.so
# RUN: env FOLDER=%t %pytest %s

# Repeated KV heads are read in place, and the mask is not built.
# RUN: attn-compile %S/Inputs/exported/grouped.mlir --emit=fused -o - \
# RUN:   | FileCheck %s --implicit-check-not='= linalg.'
# CHECK: attn.attention ins({{.*}} : tensor<?x?x4x8xf32>, tensor<?x?x2x8xf32>, tensor<?x?x2x8xf32>)

import os

import numpy as np
import pytest

from harness.abi import KernelError
from harness.calls import Call
from harness.devices import Host

RANDOM = np.random.default_rng(0)


def draw(*shapes):
    return [RANDOM.standard_normal(shape, np.float32) for shape in shapes]


def run(library, entry, *inputs):
    host = Host()
    with host.scope():
        return Call(host, f"{os.environ['FOLDER']}/{library}.so", entry, inputs, 1).run()[0]


def attend(q, k, v, adjust):
    scores = adjust(q.astype(np.float64) @ k.swapaxes(-1, -2))
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


SIZES = pytest.mark.parametrize("batch, queries, keys", [(1, 1, 3), (3, 70, 150)])


@SIZES
def test_causal(batch, queries, keys):
    q, k, v = draw((batch, 4, queries, 8), *[(batch, 4, keys, 8)] * 2)
    expected = attend(q, k, v, lambda s: np.where(np.tri(queries, keys), s / 8**0.5, -np.inf))
    close(run("causal", "main_graph", q, k, v), expected)


@SIZES
def test_grouped(batch, queries, keys):
    q, k, v = draw((batch, queries, 4, 8), *[(batch, keys, 2, 8)] * 2)
    keep = np.arange(keys) <= RANDOM.integers(keys, size=(batch, 1))
    heads = [x.swapaxes(1, 2).repeat(4 // x.shape[2], axis=1) for x in [q, k, v]]
    expected = attend(*heads, lambda s: s / 8**0.5 + np.where(keep[:, None, None], 0, -1e9))
    close(run("grouped", "main_kernel", q, k, v, keep), expected.swapaxes(1, 2))


def test_softcap():
    inputs = draw((2, 5, 4, 8), *[(2, 7, 4, 8)] * 2)
    expected = attend(*(x.swapaxes(1, 2) for x in inputs), lambda s: 5 * np.tanh(s / 5))
    close(run("softcap", "main_kernel", *inputs), expected.swapaxes(1, 2))


@pytest.mark.parametrize(
    "entry, batch, bias_batch, queries, keys",
    [("static_sizes", (2, 3), (2, 1), 5, 7), ("dynamic_sizes", (6,), (6,), 33, 90)],
)
def test_tosa(entry, batch, bias_batch, queries, keys):
    q, k, v, bias = draw((*batch, queries, 8), *[(*batch, keys, 8)] * 2, (*bias_batch, 1, keys))
    close(run("tosa", entry, q, k, v, bias), attend(q, k, v, lambda s: s / 4 + bias))


def test_sizes_are_still_checked():
    q, k, v = draw((1, 4, 5, 8), (1, 4, 5, 8), (1, 4, 6, 8))
    with pytest.raises(KernelError, match="mismatch"):
        run("causal", "main_graph", q, k, v)
