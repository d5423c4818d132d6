"""Times a language model with 4-bit weights as it generates text, beside ONNX Runtime."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import constants

import attnc
from bench.contest import counts
from bench.machine import MCPU
from bench.tables import markdown
from bench.timing import settle
from harness.arrays import Array

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The logits of the last of some new tokens, given how many came before.
Step = Callable[[Sequence[int], int], Array]


def build_model(folder: Path) -> Path:
    """The published weights, as the model builder of onnxruntime-genai quantises them for a CPU."""
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", REPOSITORY]
    command += ["-p", "int4", "-e", "cpu", "-o", str(folder), "-c", constants.HF_HUB_CACHE]
    subprocess.run([*command, "--extra_options", "hf_token=false"], check=True, stdout=sys.stderr)
    return folder / "model.onnx"


def _inputs(names: Sequence[str], new: Sequence[int], past: int) -> dict[str, Any]:
    offered = {
        "input_ids": np.array([new]),
        "attention_mask": np.ones((1, past + len(new)), np.int64),
        "position_ids": np.arange(past, past + len(new))[None],
    }
    return {name: offered[name] for name in names}


def ours(kernel: attnc.Kernel, capacity: int, threads: int = 0) -> Step:
    decoder = attnc.Decoder(kernel, capacity)
    names = [given.name for given in decoder.inputs]

    def step(new: Sequence[int], past: int) -> Array:
        if past == 0:
            decoder.truncate()
        return np.asarray(decoder(**_inputs(names, new, past), threads=threads)[0, -1])

    return step


def peer(model: Path, capacity: int, threads: int = 0) -> Step:
    """With all graph optimisations and I/O binding. Past and present share a buffer if the model's
    attention is GroupQueryAttention, and otherwise each present is the next past."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    graph = onnx.load(model, load_external_data=False).graph
    grouped = next((node for node in graph.node if node.op_type == "GroupQueryAttention"), None)
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    presents = [x.name.replace("past_key_values", "present") for x in pasts]
    names = [x.name for x in session.get_inputs() if not x.name.startswith("past_key_values")]
    _, heads, _, width = pasts[0].shape
    if grouped and not isinstance(width, int):
        width = 2 * next(x.dims[1] for x in graph.initializer if x.name == grouped.input[7])
    dtype = np.float16 if "16" in pasts[0].type else np.float32
    shape = (1, heads, capacity if grouped else 0, width)
    firsts = [onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype)) for _ in pasts]
    binding = session.io_binding()
    binding.bind_output("logits")

    def step(new: Sequence[int], past: int) -> Array:
        if past == 0 or not grouped:
            caches = binding.get_outputs()[1:] if past else firsts
            for given, present, cache in zip(pasts, presents, caches, strict=True):
                binding.bind_ortvalue_input(given.name, cache)
                if grouped:
                    binding.bind_ortvalue_output(present, cache)
                else:
                    binding.bind_output(present)
        for name, array in _inputs(names, new, past).items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((1, len(new), session.get_outputs()[0].shape[-1]), np.float32)
        binding.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
        session.run_with_iobinding(binding)
        return np.asarray(logits[0, -1])

    return step


def generate(step: Step, prompt: Sequence[int], count: int) -> Iterator[int]:
    new, past = prompt, 0
    for _ in range(count):
        new, past = [int(step(new, past).argmax())], past + len(new)
        yield new[0]


def _time(step: Step, prompt: Sequence[int], count: int) -> tuple[float, float]:
    """The seconds to the first token, and the median of those to each later one."""
    settle()
    stamps = [time.perf_counter()]
    stamps += [time.perf_counter() for _ in generate(step, prompt, count + 1)]
    first, *later = np.diff(stamps)
    return float(first), float(statistics.median(later))


def _measure(steps: Sequence[Step], length: int, count: int, rounds: int) -> list[str]:
    prompt = np.random.default_rng(0).integers(1000, 30000, length).tolist()
    got, expected = (step(prompt, 0) for step in steps)
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    # Activations of 8 bits make ONNX Runtime differ from itself by several per cent.
    if not error < 0.2:
        raise SystemExit(f"error: after {length} tokens the logits differ by {error:.1e}")
    turns = [[_time(step, prompt, count) for step in steps] for _ in range(rounds)]
    cells = []
    for own, theirs in np.min(turns, axis=0).T:
        cells += [f"{own * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / own:.2f}"]
    return [*cells, f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench generate", description=__doc__)
    parser.add_argument("--model", type=Path, help=f"an ONNX file (default: build {REPOSITORY})")
    parser.add_argument("--weights", type=Path, help="a file to keep ours in, for later runs")
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--prompts", type=counts, default="32,512", help="their lengths")
    parser.add_argument("--tokens", type=int, default=64, help="how many follow the first")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    options, rows = parser.parse_args(), []
    count, rounds = max(options.tokens, 1), max(options.rounds, 1)
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or build_model(Path(folder))
        weights = options.weights or Path(folder, "weights.safetensors")
        kernel = attnc.compile(model, mcpu=MCPU, weights=weights, require_fusion=True)
        capacity = max(options.prompts) + count
        for threads in options.threads:
            steps = [ours(kernel, capacity, threads), peer(model, capacity, threads)]
            for length in options.prompts:
                rows.append([str(length), str(threads), *_measure(steps, length, count, rounds)])
    print(f"\n### {options.model or REPOSITORY}: milliseconds\n")
    headers = [
        f"{what}: {who}" for what in ("prompt", "token") for who in ("attnc", "ort", "ratio")
    ]
    print(markdown(["prompt", "threads", *headers, "difference"], rows))


if __name__ == "__main__":
    main()
