"""Times each variant of examples/gallery.py as attnc.jit compiles it, beside eager and Inductor."""

import argparse
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import attnc
from bench.tables import markdown
from bench.timing import take_turn

GALLERY = Path(__file__).resolve().parents[2] / "examples/gallery.py"
FIRST_CALL = """
import runpy, sys, time
gallery = runpy.run_path(sys.argv[1])
variant = gallery[sys.argv[2]]
arguments = gallery["arguments"](variant, *map(int, sys.argv[3:]))
begin = time.perf_counter()
gallery["attnc"].jit(variant)(*arguments)
print(time.perf_counter() - begin)
"""


def time_in_new_process(name: str, shape: tuple[int, ...]) -> float:
    command = [sys.executable, "-c", FIRST_CALL, str(GALLERY), name, *map(str, shape)]
    with tempfile.TemporaryDirectory() as empty:
        return float(subprocess.check_output(command, env=os.environ | {"ATTNC_CACHE_DIR": empty}))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench gallery", description=__doc__)
    parser.add_argument("names", nargs="*", help="the variants, by default all")
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--train", action="store_true", help="time the backward pass too")
    return parser.parse_args()


def infer(run: Callable[..., Tensor], arguments: Sequence[Any]) -> Sequence[Tensor]:
    with torch.no_grad():
        return [run(*arguments)]


def train(run: Callable[..., Tensor], arguments: Sequence[Any]) -> Sequence[Tensor]:
    """The result, and the gradient of each tensor. V serves as the cotangent."""
    tensors = [x.requires_grad_() for x in arguments if isinstance(x, Tensor)]
    out = run(*arguments)
    return out, *torch.autograd.grad(out, tensors, tensors[2].detach())


def main() -> None:
    options, gallery = parse(), runpy.run_path(str(GALLERY))
    variants = {variant.__name__: variant for variant in gallery["GALLERY"]}
    if unknown := set(options.names) - variants.keys():
        raise SystemExit(f"there is no variant '{min(unknown)}'; choose from {', '.join(variants)}")

    step = train if options.train else infer
    rows, ratios = [], []
    for name in options.names or variants:
        variant = variants[name]
        arguments = gallery["arguments"](variant, 1, options.heads, options.tokens, 64)
        begin = time.perf_counter()
        ours = attnc.jit(variant, require_fusion=True)
        results = step(ours, arguments)
        first = time.perf_counter() - begin
        for result, expected in zip(results, step(variant, arguments), strict=True):
            error = (result - expected).norm() / expected.norm()
            assert error < 1e-3, f"{name} is off by {error:.2g}"
        contenders = [partial(step, x, arguments) for x in (ours, variant, torch.compile(variant))]
        contenders[-1]()
        least = [math.inf] * len(contenders)
        for _ in range(options.rounds):
            least = [min(x, take_turn(run)) for x, run in zip(least, contenders, strict=True)]
        ratios.append(min(least[1:]) / least[0])
        rows.append([name, *(f"{x * 1e3:.1f}" for x in least), f"{ratios[-1]:.1f}", f"{first:.1f}"])

    rows.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.1f}"])
    passes = "forward and backward" if options.train else "forward"
    print(f"\n### The gallery, {passes}, f32 [1, {options.heads}, {options.tokens}, 64]\n")
    header = ["variant", "attnc, ms", "eager", "Inductor", "ratio", "first call, s"]
    print(markdown(header, rows))
    if options.train:
        return
    cold = time_in_new_process(rows[0][0], (1, options.heads, options.tokens, 64))
    print(
        f"\nIn a new process, which imports PyTorch's tracer, the first of them took {cold:.1f} s."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ATTNC_CACHE_DIR"] = cache
        main()
