"""Runs each function of a file with static shapes on random inputs, against its reference."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)


def draw(tensor):
    *sizes, element = tensor.split("x")
    shape = tuple(map(int, sizes))
    if element == "i1":
        return rng.random(shape) < 0.6
    if element == "i32":
        return rng.integers(0, 7, shape, np.int32)
    return rng.standard_normal(shape).astype(f"float{element[1:]}")


graph = sys.argv[1]
entries = re.findall(r"func\.func @(\w+)\((.*?)\)", Path(graph).read_text(), re.DOTALL)
assert entries
for entry, arguments in entries:
    print(entry, flush=True)
    subprocess.run(
        ["attn-compile", graph, f"--entry={entry}", "--require-fusion", "--emit=fused", "-o", "-"],
        stdout=subprocess.DEVNULL,
        check=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        command = ["attn-run", graph, f"--entry={entry}", "--check", "-o", folder]
        for name, tensor in re.findall(r"%(\w+): tensor<(\w+)>", arguments):
            np.save(f"{folder}/{name}.npy", draw(tensor))
            command += ["-i", f"{folder}/{name}.npy"]
        subprocess.run(command, check=True)
