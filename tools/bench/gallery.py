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
from functools import partial
from pathlib import Path

import torch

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
    return parser.parse_args()


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    options, gallery = parse(), runpy.run_path(str(GALLERY))
    variants = {variant.__name__: variant for variant in gallery["GALLERY"]}
    if unknown := set(options.names) - variants.keys():
        raise SystemExit(f"there is no variant '{min(unknown)}'; choose from {', '.join(variants)}")

    rows, ratios = [], []
    for name in options.names or variants:
        variant = variants[name]
        arguments = gallery["arguments"](variant, 1, options.heads, options.tokens, 64)
        begin = time.perf_counter()
        ours = attnc.jit(variant, require_fusion=True)
        result = ours(*arguments)
        first = time.perf_counter() - begin
        torch.testing.assert_close(result, variant(*arguments), rtol=1e-3, atol=1e-3)
        contenders = [partial(run, *arguments) for run in (ours, variant, torch.compile(variant))]
        contenders[-1]()
        least = [math.inf] * len(contenders)
        for _ in range(options.rounds):
            least = [min(x, take_turn(run)) for x, run in zip(least, contenders, strict=True)]
        ratios.append(min(least[1:]) / least[0])
        rows.append([name, *(f"{x * 1e3:.1f}" for x in least), f"{ratios[-1]:.1f}", f"{first:.1f}"])

    rows.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.1f}"])
    print(f"\n### The gallery, f32 [1, {options.heads}, {options.tokens}, 64]\n")
    header = ["variant", "attnc, ms", "eager", "Inductor", "ratio", "first call, s"]
    print(markdown(header, rows))
    cold = time_in_new_process(rows[0][0], (1, options.heads, options.tokens, 64))
    print(
        f"\nIn a new process, which imports PyTorch's tracer, the first of them took {cold:.1f} s."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ATTNC_CACHE_DIR"] = cache
        main()
