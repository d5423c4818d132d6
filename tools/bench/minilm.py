"""Times a whole published model, as its ONNX file comes, beside ONNX Runtime."""

import argparse
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from ctypes import byref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from bench.contest import counts
from bench.machine import MCPU
from bench.tables import markdown
from bench.timing import take_turn
from harness import abi
from harness.arrays import Array

VOCABULARY, WIDTH = 30522, 384
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Batch:
    name: str
    #: The texts are padded to the longest.
    lengths: Sequence[int]

    def inputs(self) -> dict[str, Array]:
        """In the order in which the model takes them."""
        mask = np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]
        tokens = np.random.default_rng(0).integers(1000, VOCABULARY, mask.shape) * mask
        return {
            "input_ids": tokens,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(tokens),
        }


BATCHES = [
    Batch("1x16", [16]),
    Batch("1x128", [128]),
    Batch("1x512", [512]),
    Batch("8x128-padded", range(128, 16, -14)),
    Batch("4x512-padded", range(512, 0, -128)),
]


def download() -> str:
    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def describe_array(array: Array) -> abi.Tensor:
    strides = [step // array.itemsize for step in array.strides]
    return abi.describe(array.ctypes.data, array.dtype, array.shape, strides)


def _ours(library: Path, inputs: dict[str, Array], threads: int) -> Callable[[], Array]:
    arrays = [*inputs.values(), np.empty((*inputs["input_ids"].shape, WIDTH), np.float32)]
    arguments = [byref(abi.Context(threads)), *(byref(describe_array(array)) for array in arrays)]
    entry = abi.function(str(library), "model")

    def call() -> Array:
        entry(*arguments).check()
        return arrays[-1]

    return call


def _peer(model: str, inputs: dict[str, Array], threads: int) -> Callable[[], Array]:
    """With all of its graph optimisations, which are the default."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    return lambda: np.asarray(session.run(None, inputs)[0])


def _measure(model: str, library: Path, batch: Batch, threads: int, rounds: int) -> list[str]:
    inputs = batch.inputs()
    contenders = [_ours(library, inputs, threads), _peer(model, inputs, threads)]
    got, expected = (contender() for contender in contenders)
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE:
        raise SystemExit(f"error: on {batch.name} the results differ by {error:.1e}")
    seconds = [math.inf, math.inf]
    for _ in range(rounds):
        seconds = [min(s, take_turn(c)) for s, c in zip(seconds, contenders, strict=True)]
    times = [f"{s * 1e3:#.3g}".rstrip(".") for s in seconds]
    return [batch.name, str(threads), *times, f"{seconds[1] / seconds[0]:.2f}", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench minilm", description=__doc__)
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender takes")
    options, model = parser.parse_args(), download()
    with tempfile.TemporaryDirectory() as folder:
        library, begin = Path(folder) / "model.so", time.perf_counter()
        flags = ["--require-fusion", f"--mcpu={MCPU}"]
        subprocess.run(["attn-compile", model, *flags, "-o", library], check=True)
        seconds = time.perf_counter() - begin
        rows = [
            _measure(model, library, batch, threads, max(options.rounds, 1))
            for threads in options.threads
            for batch in BATCHES
        ]
    print(f"\n### all-MiniLM-L6-v2, compiled in {seconds:.1f} s: milliseconds\n")
    print(markdown(["case", "threads", "attnc", "ort", "ort / attnc", "difference"], rows))


if __name__ == "__main__":
    main()
