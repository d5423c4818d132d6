"""Masks that people write, against NumPy, and the tiles that they skip."""

# RUN: %pytest %s
# RUN: %simulate TARGET=sm_80 %pytest %s -k 'by_head or floored'

import os
import re
import subprocess

import numpy as np
import pytest

from harness import ops
from harness.builder import argument, call, compare, constant, evaluate, generate, static
from harness.calls import Call
from harness.devices import Cuda, Host
from harness.graphs import Graph

TARGET = os.environ.get("TARGET", "cpu")
TOKENS = 197


def patch_grid(division, i, j):
    """Neighbouring rows of a 14 by 14 grid behind a class token, which all tokens see."""
    own, other = (call(division, token - 1, 14) for token in (i, j))
    return (abs(other - own) <= 1) | compare("eq", j, 0)


def by_head(h, i, j):
    """The truncf is inexact, so it does not fold, and the tile tests share it with the region."""
    return abs(j - i) <= (h.to("f32") * constant(7.3, "f64").to("f32")).to("i64")


def in_i64(rule):
    return lambda *at: rule(*(x.to("i64") for x in at))


MASKS = {
    "causal": in_i64(lambda h, i, j: j <= i),
    "window": in_i64(lambda h, i, j: abs(j - i) < 16),
    "quotient": in_i64(lambda h, i, j: call("divsi", j - i, 16) + 2 >= 0),
    "patches": in_i64(lambda h, i, j: patch_grid("divsi", i, j)),
    "floored_patches": in_i64(lambda h, i, j: patch_grid("floordivsi", i, j)),
    "bits": in_i64(lambda h, i, j: call("remsi", call("xori", i, j), 10) > 2),
    "wrapping": lambda h, i, j: j.to("i8").to("index") <= i,
    "by_head": in_i64(by_head),
}


def graph_and_mask(name):
    q, v = (argument(x, f"3x{TOKENS}x16xf32") for x in "qv")
    mask = generate([*map(static, (3, TOKENS, TOKENS))], MASKS[name])
    out = ops.matmul(ops.softmax(ops.mask(ops.dots(q, q), mask)), v)
    return Graph.of(name, [q, v], [out]), *evaluate([mask], {}, exact=False)


@pytest.mark.parametrize("name", [*MASKS][2:])
def test_value(name, tmp_path):
    library = tmp_path / "masked.so"
    graph, visible = graph_and_mask(name)
    graph.compile(library, [f"--target={TARGET}"])
    v = np.random.default_rng(0).normal(size=(3, TOKENS, 16)).astype(np.float32)
    device = Host() if TARGET == "cpu" else Cuda()
    with device.scope():
        [out] = Call(device, str(library), "f", [np.zeros_like(v), v], 1).run()
    np.testing.assert_allclose(out, visible / visible.sum(-1, keepdims=True) @ v, atol=1e-5)


@pytest.mark.parametrize("name", [*MASKS][:5])
def test_tiles_are_skipped(name):
    graph, [visible, *_] = graph_and_mask(name)
    command = ["attn-compile", "-", "--explain", f"--target={TARGET}"]
    command.append("--schedule=query_tile=16,key_tile=16" + ",warps=1" * (TARGET != "cpu"))
    text = subprocess.check_output(command, input=graph.text, text=True)
    visited = sum(map(int, re.search(r"(\d+) full .* (\d+) partial", text).groups()))
    starts = np.arange(0, TOKENS, 16)
    needed = np.add.reduceat(np.add.reduceat(visible, starts, 0), starts, 1).astype(bool).sum()
    assert visited <= needed < len(starts) ** 2
