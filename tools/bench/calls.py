"""Times what the Python package adds to a kernel: each call, and loading from the cache.

The calls are on one query and eight keys of one head, and their times hold the kernel's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import attnc
import attnc.torch
from bench.tables import markdown

GRAPH = Path(__file__).resolve().parents[2] / "examples/causal.mlir"
FIRST_COMPILE = """
import attnc, sys, time
begin = time.perf_counter()
attnc.compile(sys.argv[1])
print(time.perf_counter() - begin)
"""


def time_calls() -> list[list[str]]:
    kernel = attnc.compile(GRAPH)
    q, k, v = tensors = [torch.randn(1, 1, tokens, 64) for tokens in (1, 8, 8)]
    arrays = [tensor.numpy() for tensor in tensors]
    calls: dict[str, Callable[[], object]] = {
        "kernel(q, k, v), NumPy": lambda: kernel(*arrays),
        "kernel(q, k, v), PyTorch": lambda: kernel(q, k, v),
        "attnc's scaled_dot_product_attention": lambda: attnc.torch.scaled_dot_product_attention(
            q, k, v
        ),
        "PyTorch's scaled_dot_product_attention": lambda: (
            torch.nn.functional.scaled_dot_product_attention(q, k, v)
        ),
        "attnc's flex_attention, with a mask_mod": lambda: attnc.torch.flex_attention(
            q, k, v, mask_mod=lambda b, h, i, j: i >= j
        ),
    }
    # They take turns, so that a slow spell of the machine meets them all.
    rounds = [[timeit.timeit(call, number=200) / 200 for call in calls.values()] for _ in range(30)]
    best = map(min, zip(*rounds, strict=True))
    return [[name, f"{seconds * 1e6:.1f} µs"] for name, seconds in zip(calls, best, strict=True)]


def time_loads() -> list[list[str]]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_COMPILE, str(GRAPH)]
        environment = os.environ | {"ATTNC_CACHE_DIR": cache}
        cold, *warm = [float(subprocess.check_output(command, env=environment)) for _ in range(6)]
    return [
        ["a process's first compile, cache empty", f"{cold * 1e3:.0f} ms"],
        ["the same from the cache, slowest of five", f"{max(warm) * 1e3:.0f} ms"],
    ]


def main() -> None:
    argparse.ArgumentParser(prog="tools/dev bench calls", description=__doc__).parse_args()
    print("\n### Calls from Python\n")
    print(markdown(["what", "time"], time_calls() + time_loads()))


if __name__ == "__main__":
    main()
