"""Takes one graph through attn-compile and attn-run, on tensors that it makes up."""

import json
import re
import shlex
import subprocess
import tempfile
import textwrap
from pathlib import Path

import numpy as np

from harness.graphs import EXAMPLES

HEADS, TOKENS, WIDTH = 12, 1024, 64  # GPT-2's


def run(title: str, folder: str, *command: str) -> str:
    print(f"\n== {title}\n$ {shlex.join(command)}", flush=True)
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.returncode)
    return done.stdout


def main() -> None:
    graph = (EXAMPLES / "causal.mlir").read_text()
    print(f"== The graph: examples/causal.mlir\n{graph.rstrip()}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "causal.mlir").write_text(graph)
        random = np.random.default_rng(0)
        for name in "qkv":
            tensor = random.standard_normal((1, HEADS, TOKENS, WIDTH), np.float32)
            np.save(Path(folder, f"{name}.npy"), tensor)

        fused = run(
            "What was fused",
            folder,
            *["attn-compile", "causal.mlir", "--remarks", "--emit=fused", "-o", "-"],
        )
        for op in re.findall(r"^ *%\w+ = attn\.attention.*?^ *\} ->.*?$", fused, re.M | re.S):
            print(f"...\n{textwrap.dedent(op)}\n...")
        report = run(
            f"Its error and speed, on {HEADS} heads of {TOKENS} random tokens",
            folder,
            *["attn-run", "causal.mlir", "-i", "q.npy", "k.npy", "v.npy"],
            *["--check", "--benchmark"],
        )
    print(report, end="")
    timing = json.loads(report.splitlines()[-1])
    flops = 4 * WIDTH * HEADS * TOKENS * (TOKENS + 1) / 2
    print(
        f"\nCompiled in {timing['compile_ms']:.0f} ms. A call takes {timing['median_ms']:.2f} ms: "
        f"{flops / timing['median_ms'] / 1e6:.0f} GFLOP/s of useful work."
    )


if __name__ == "__main__":
    main()
