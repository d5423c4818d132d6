"""What a check is made of, and how one is run on a device."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness import abi
from harness.arrays import Array
from harness.calls import Call
from harness.devices import Cuda, Device
from harness.graphs import Graph
from harness.oracle import MismatchError, require_accurate
from harness.sampling import Effort, Sampler


@dataclass(frozen=True)
class Problem:
    label: str
    inputs: Mapping[str, Array]
    #: The results in float64 if given True, and as the unfused graph rounds them if False.
    #: A pattern means that the kernel must refuse the inputs with such a message.
    expected: Callable[[bool], Sequence[Array]] | re.Pattern[str]
    strided_results: bool = False
    largest_score: float = 0


@dataclass(frozen=True)
class Check:
    name: str
    graph: Graph
    problems: Callable[[Sampler], Iterator[Problem]]


def _require_same_bits(first: Sequence[Array], second: Sequence[Array], when: str) -> None:
    if any(a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=True)):
        raise MismatchError(f"the bits change {when}")


def _solve(device: Device, library: str, graph: Graph, problem: Problem, effort: Effort) -> float:
    def prepare() -> Call:
        inputs = [problem.inputs[name] for name in graph.arguments]
        return Call(device, library, graph.entry, inputs, graph.results, problem.strided_results)

    if isinstance(problem.expected, re.Pattern):
        try:
            prepare().run()
        except abi.KernelError as error:
            if problem.expected.search(str(error)):
                return 0.0
            raise
        raise MismatchError("the inputs were accepted")

    call = prepare()
    results = call.run()
    oracles = zip(results, problem.expected(True), problem.expected(False), strict=True)
    share = max(require_accurate(*triple, problem.largest_score) for triple in oracles)
    for threads in effort.repeats:
        _require_same_bits(results, call.run(threads), f"in a repeat with threads={threads}")
    if effort.capture and isinstance(device, Cuda):
        replay = device.capture(library, graph.entry, call.tensors)
        for _ in range(2):
            call.poison()
            replay()
            _require_same_bits(results, call.fetch(), "in a CUDA graph")
    return share


def run_check(device: Device, library: str, check: Check, effort: Effort) -> tuple[int, float]:
    """Returns how many problems ran, and the largest share of the allowed error that one used."""
    sampler = Sampler(np.random.default_rng([effort.seed, zlib.crc32(check.name.encode())]), effort)
    shares = []
    for problem in check.problems(sampler):
        try:
            with device.scope():
                shares.append(_solve(device, library, check.graph, problem, effort))
        except (AssertionError, abi.KernelError, OSError) as error:
            raise MismatchError(f"{problem.label}: {error}") from error
    return len(shares), max(shares)
