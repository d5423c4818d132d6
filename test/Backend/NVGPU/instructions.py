"""What --explain counts in the machine code of the default schedules, at width 128.

A bias adds at most two fifths to the key loop, and neither it nor a mask makes a kernel spill.
"""

# REQUIRES: ptxas
# RUN: %pytest %s

import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
import triton

from harness.catalog import TABLES, VARIANTS

TOOLS = Path(triton.knobs.nvidia.nvdisasm.path).parent


@cache
def explain(target, name):
    graph = (VARIANTS | TABLES)[name].graph("bf16", 128)
    command = ["attn-compile", "-", f"--target={target}", "--explain", "--inputs=q=8x16x1024x128"]
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:{TOOLS}"}
    return subprocess.check_output(command, input=graph.text, text=True, env=environment)


def count(target, name):
    """The instructions of a round, and the tensor instructions among them."""
    [found] = re.findall(r"loop has (\d+) instructions, .* of (\d+) tensor", explain(target, name))
    return tuple(map(int, found))


@pytest.mark.parametrize(
    ("target", "products", "most", "occupancy"),
    [("sm_90a", 16, 32, "1 block: 12 of 64 warps"), ("sm_80", 128, 4, "2 blocks: 8 of 64 warps")],
)
def test_plain(target, products, most, occupancy):
    instructions, tensor = count(target, "plain")
    assert tensor == products
    # A thread has 64 or 32 scores, and needs four instructions for each.
    assert 4 * 32 + tensor < instructions <= most * tensor
    assert f"a multiprocessor holds {occupancy}" in explain(target, "plain")


@pytest.mark.parametrize(
    ("target", "name"),
    [("sm_90a", "alibi"), ("sm_90a", "relative_bias"), ("sm_90a", "bias"), ("sm_80", "bias")],
)
def test_bias(target, name):
    (plain, products), (biased, same) = count(target, "plain"), count(target, name)
    assert products == same
    assert plain < biased <= 1.4 * plain
    assert set(re.findall(r"spills (\d+) bytes", explain(target, name))) == {"0"}


def test_dense_mask():
    assert set(re.findall(r"spills (\d+) bytes", explain("sm_90a", "mask"))) == {"0"}
