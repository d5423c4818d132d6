"""Times a layer and a whole language model with quantised weights, beside ONNX Runtime."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from ctypes import byref
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from bench.contest import counts
from bench.decoders import Decoder, Format, Sizes
from bench.machine import MCPU
from bench.minilm import describe_array
from bench.tables import markdown
from bench.timing import settle, take_turn
from harness import abi
from harness.arrays import Array

#: A layer of Qwen3-0.6B's sizes, and all of SmolLM2-135M's.
LAYER = Sizes(layers=1, width=1024, hidden=3072, heads=16, key_heads=8, head=128)
MODEL = Sizes(layers=30, width=576, hidden=1536, heads=9, key_heads=3, head=64, vocabulary=49152)
#: Our error may be so many times the peer's.
MOST_ERROR = 2
#: A call this long is timed only twice.
LONG_SECONDS = 0.25


@dataclass(frozen=True)
class Case:
    name: str
    sizes: Sizes
    kind: Format
    tokens: tuple[int, ...] = (1,)

    @property
    def levels(self) -> tuple[int, ...]:
        """With an `accuracy_level` of 4, both contenders round the input to 8 bits."""
        return (0, 4) if self.kind.block else (0,)


CASES = [
    Case("layer-q4-32", LAYER, Format(4, 32), (1, 16, 128)),
    Case("layer-q4-32-zeros", LAYER, Format(4, 32, has_zeros=True)),
    Case("layer-q4-128", LAYER, Format(4, 128)),
    Case("layer-q4-128-zeros", LAYER, Format(4, 128, has_zeros=True)),
    Case("layer-q8-32", LAYER, Format(8, 32), (1, 128)),
    Case("layer-dynamic-int8", LAYER, Format(8), (1, 128)),
    Case("model-q4-32", MODEL, Format(4, 32), (1, 16, 128, 512)),
]


def _ours(library: Path, inputs: dict[str, Array], out: Array, threads: int) -> Callable[[], None]:
    tensors = [byref(describe_array(array)) for array in (*inputs.values(), out)]
    call = partial(abi.function(str(library), "model"), byref(abi.Context(threads)), *tensors)
    return lambda: call().check()


def _open_peer(model: Path, threads: int) -> onnxruntime.InferenceSession:
    """With all of its graph optimisations, which are the default."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options)


def _peer(
    session: onnxruntime.InferenceSession, inputs: dict[str, Array], out: Array
) -> Callable[[], None]:
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)
    return partial(session.run_with_iobinding, binding)


def _compare(
    contenders: list[Callable[[], None]], out: Array, exact: Array, rounds: int
) -> list[str]:
    errors, seconds = [], []
    for contender in contenders:
        out.fill(np.nan)
        settle()
        begin = time.perf_counter()
        contender()
        seconds.append(time.perf_counter() - begin)
        errors.append(np.linalg.norm(out[0] - exact) / np.linalg.norm(exact))
    if not errors[0] <= MOST_ERROR * errors[1]:
        raise SystemExit(f"error: our error is {errors[0]:.1e}, and the peer's {errors[1]:.1e}")
    for _ in range(rounds if min(seconds) < LONG_SECONDS else 1):
        seconds = [min(s, take_turn(c)) for s, c in zip(seconds, contenders, strict=True)]
    times = [f"{s * 1e3:#.3g}".rstrip(".") if s < 1 else f"{s * 1e3:.0f}" for s in seconds]
    return [*times, f"{seconds[1] / seconds[0]:.2f}", *(f"{error:.1e}" for error in errors)]


def _measure(case: Case, options: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    print(case.name, file=sys.stderr, flush=True)
    decoder = Decoder(case.sizes, case.kind)
    exact = decoder.evaluate(max(case.tokens))
    for level in case.levels:
        model, library = folder / "model.onnx", folder / f"{case.name}-{level}.so"
        model.write_bytes(decoder.serialize(level))
        flags = ["--require-fusion", f"--mcpu={MCPU}"]
        subprocess.run(["attn-compile", model, *flags, "-o", library], check=True)
        for threads in options.threads:
            session = _open_peer(model, threads)
            for tokens in case.tokens:
                inputs = decoder.inputs(tokens)
                out = np.empty((1, *exact[:tokens].shape), np.float32)
                contenders = [_ours(library, inputs, out, threads), _peer(session, inputs, out)]
                figures = _compare(contenders, out, exact[:tokens], max(options.rounds, 1))
                yield [case.name, str(level or ""), str(tokens), str(threads), *figures]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench weights", description=__doc__)
    parser.add_argument("--cases", default="", help="a pattern that their names have")
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.cases, case.name)]
    if not cases:
        parser.error(f"the cases are {', '.join(case.name for case in CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for case in cases for row in _measure(case, options, Path(folder))]
    print("\n### Quantised weights: milliseconds, and the relative error against float64\n")
    header = ["case", "accuracy_level", "tokens", "threads", "attnc", "ort", "ort / attnc"]
    print(markdown([*header, "attnc's error", "ort's error"], rows))


if __name__ == "__main__":
    main()
