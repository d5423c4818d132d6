"""Masks that people write, against NumPy, and the tiles that they skip."""

import os
import re
import subprocess

import numpy as np
import pytest

from harness.calls import Call
from harness.devices import Cuda, Host
from harness.graphs import Graph

TARGET = os.environ.get("TARGET", "cpu")
TOKENS = 197
CONSTANTS = "\n".join(f"%n{n} = arith.constant {n} : i64" for n in (0, 1, 2, 10, 14, 16))


def truncated(x, y):
    return np.trunc(x / y)


def patch_grid(division):
    """Neighbouring rows of a 14 by 14 grid behind a class token, which all tokens see."""
    return f"""
        %i1 = arith.subi %i, %n1 : i64
        %j1 = arith.subi %j, %n1 : i64
        %own = arith.{division} %i1, %n14 : i64
        %other = arith.{division} %j1, %n14 : i64
        %gap = arith.subi %other, %own : i64
        %size = math.absi %gap : i64
        %near = arith.cmpi sle, %size, %n1 : i64
        %class = arith.cmpi eq, %j, %n0 : i64
        %keep = arith.ori %near, %class : i1"""


MASKS = {
    "causal": ("%keep = arith.cmpi sle, %j, %i : i64", lambda h, i, j: j <= i),
    "window": (
        """%gap = arith.subi %j, %i : i64
        %size = math.absi %gap : i64
        %keep = arith.cmpi slt, %size, %n16 : i64""",
        lambda h, i, j: abs(j - i) < 16,
    ),
    "quotient": (
        """%gap = arith.subi %j, %i : i64
        %blocks = arith.divsi %gap, %n16 : i64
        %sum = arith.addi %blocks, %n2 : i64
        %keep = arith.cmpi sge, %sum, %n0 : i64""",
        lambda h, i, j: truncated(j - i, 16) + 2 >= 0,
    ),
    "patches": (
        patch_grid("divsi"),
        lambda h, i, j: (abs(truncated(j - 1, 14) - truncated(i - 1, 14)) <= 1) | (j == 0),
    ),
    "floored_patches": (
        patch_grid("floordivsi"),
        lambda h, i, j: (abs((j - 1) // 14 - (i - 1) // 14) <= 1) | (j == 0),
    ),
    "bits": (
        """%bits = arith.xori %i, %j : i64
        %rest = arith.remsi %bits, %n10 : i64
        %keep = arith.cmpi sgt, %rest, %n2 : i64""",
        lambda h, i, j: (i ^ j) % 10 > 2,
    ),
    "wrapping": (
        """%byte = arith.index_cast %key : index to i8
        %back = arith.index_cast %byte : i8 to index
        %keep = arith.cmpi sle, %back, %query : index""",
        lambda h, i, j: j.astype(np.int8) <= i,
    ),
    # The truncf is inexact, so it does not fold, and the tile tests share it with the region.
    "by_head": (
        """%wide = arith.constant 7.3 : f64
        %rate = arith.truncf %wide : f64 to f32
        %real = arith.sitofp %h : i64 to f32
        %reach = arith.mulf %real, %rate : f32
        %whole = arith.fptosi %reach : f32 to i64
        %gap = arith.subi %j, %i : i64
        %size = math.absi %gap : i64
        %keep = arith.cmpi sle, %size, %whole : i64""",
        lambda h, i, j: abs(j - i) <= np.trunc(7.3 * h),
    ),
}


def graph(name):
    return Graph(
        name,
        f"""!heads = tensor<3x{TOKENS}x16xf32>
        !scores = tensor<3x{TOKENS}x{TOKENS}xf32>
        func.func @masked(%q: !heads, %v: !heads) -> !heads {{
          %mask = tensor.generate {{
          ^bb0(%head: index, %query: index, %key: index):
            %h = arith.index_cast %head : index to i64
            %i = arith.index_cast %query : index to i64
            %j = arith.index_cast %key : index to i64
            {CONSTANTS}
            {MASKS[name][0]}
            tensor.yield %keep : i1
          }} : tensor<3x{TOKENS}x{TOKENS}xi1>
          %dots = attn.matmul %q, %q transpose_rhs : (!heads, !heads) -> !scores
          %scores = attn.mask %dots where %mask : !scores, tensor<3x{TOKENS}x{TOKENS}xi1>
          %weights = attn.softmax %scores : !scores
          %out = attn.matmul %weights, %v : (!scores, !heads) -> !heads
          return %out : !heads
        }}""",
    )


@pytest.mark.parametrize("name", [*MASKS][2:])
def test_value(name, tmp_path):
    library = tmp_path / "masked.so"
    graph(name).compile(library, [f"--target={TARGET}"])
    v = np.random.default_rng(0).normal(size=(3, TOKENS, 16)).astype(np.float32)
    device = Host() if TARGET == "cpu" else Cuda()
    with device.scope():
        [out] = Call(device, str(library), "masked", [np.zeros_like(v), v], 1).run()
    visible = MASKS[name][1](*np.indices((3, TOKENS, TOKENS)))
    np.testing.assert_allclose(out, visible / visible.sum(-1, keepdims=True) @ v, atol=1e-5)


@pytest.mark.parametrize("name", [*MASKS][:5])
def test_tiles_are_skipped(name):
    command = ["attn-compile", "-", "--explain", f"--target={TARGET}"]
    command.append("--schedule=query_tile=16,key_tile=16" + ",warps=1" * (TARGET != "cpu"))
    text = subprocess.check_output(command, input=graph(name).text, text=True)
    visited = sum(map(int, re.search(r"(\d+) full .* (\d+) partial", text).groups()))
    visible = MASKS[name][1](0, *np.indices((TOKENS, TOKENS)))
    starts = np.arange(0, TOKENS, 16)
    needed = np.add.reduceat(np.add.reduceat(visible, starts, 0), starts, 1).astype(bool).sum()
    assert visited <= needed < len(starts) ** 2
