"""Times the CPU kernels beside PyTorch's SDPA, ONNX Runtime and FlexAttention.

Every contender's result is checked first. Prints Markdown.
"""

import argparse
import ctypes
import importlib.metadata
import math
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from bench.cases import CPU_PEERS, Case, cpu_cases, names_among, regex
from bench.layers import layer_cases, measure_layers
from bench.retention import measure_retention, retention_cases
from bench.tables import markdown
from bench.timing import take_turn
from bench.workload import Contender, Workload
from harness import abi
from harness.graphs import CompileError

OURS, LIMIT = "attnc", "limit"
RELATED = [("paged", "decode"), ("window-10x", "window"), ("padded-window-10x", "padded-window")]


@dataclass(frozen=True)
class Result:
    case: Case
    threads: int
    seconds: dict[str, float]
    #: GFLOP/s, or GB/s where memory is the bound: ours, and the machine's.
    rate: float
    limit: float
    ort_spelling: str


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        source, library = Path(__file__).with_name("limits.c"), folder / "limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
        self.limits = ctypes.CDLL(str(library))
        self.limits.multiply.restype = ctypes.c_double

    def _ours(self, work: Workload, threads: int) -> Iterator[tuple[str, Contender]]:
        for index, schedule in enumerate(["", *self._options.schedule]):
            library = self._folder / f"{work.case.graph.name}-{index}.so"
            if not library.exists():
                work.case.graph.compile(library, [f"--schedule={schedule}"])
            yield schedule or OURS, work.ours(str(library), abi.Context(threads))

    def _torch_peers(self, work: Workload, peers: list[str]) -> Iterator[tuple[str, Contender]]:
        case = work.case
        if "sdpa" in peers and not case.variant.score:
            yield "sdpa", work.sdpa()
        if "flex" in peers and (case.masked or case.variant.score or self._options.flex_everywhere):
            yield "flex", work.flex()

    def _fastest_ort(self, work: Workload, threads: int) -> tuple[str, Contender]:
        from bench import ort

        def trial(spelling: tuple[str, Contender]) -> float:
            work.verify(spelling[1])
            return min(take_turn(spelling[1]) for _ in range(2))

        return min(ort.contenders(work, threads), key=trial)

    def _limit(self, work: Workload, threads: int) -> tuple[Callable[[], object], float, float]:
        """A loop that runs at the case's ceiling, the work in it, and the work in the case."""
        if work.case.memory_bound:
            data = torch.cat([work.k, work.v])
            size = ctypes.c_size_t(data.nbytes)

            def scan() -> None:
                self.limits.scan(threads, ctypes.c_void_p(data.data_ptr()), size)

            return scan, data.nbytes, data.nbytes
        multiply = partial(self.limits.multiply, threads, work.case.dtype == "bf16")
        return multiply, multiply(), work.flops

    def measure(self, work: Workload, threads: int) -> Result:
        torch.set_num_threads(threads)
        peers = self._options.peers if work.case.has_peers else []
        contenders = dict([*self._ours(work, threads), *self._torch_peers(work, peers)])
        spelling = ""
        # ONNX Runtime has no bf16 attention on the CPU.
        if "ort" in peers and work.case.dtype == "f32":
            spelling, contenders["ort"] = self._fastest_ort(work, threads)
        for name, contender in contenders.items():
            try:
                work.verify(contender)
            except AssertionError as error:
                raise SystemExit(f"error: {name} is wrong on {work.case.name}: {error}") from error

        contenders[LIMIT], limit_work, case_work = self._limit(work, threads)
        seconds = dict.fromkeys(contenders, math.inf)
        for _ in range(self._options.rounds):
            for name, contender in contenders.items():
                seconds[name] = min(seconds[name], take_turn(contender))
        rate, limit = case_work / seconds[OURS] / 1e9, limit_work / seconds[LIMIT] / 1e9
        return Result(work.case, threads, seconds, rate, limit, spelling)


def speedup(result: Result) -> float | None:
    peers = [seconds for name, seconds in result.seconds.items() if name in CPU_PEERS]
    return min(peers) / result.seconds[OURS] if peers else None


def row(result: Result, columns: list[str], one_thread: Result | None) -> list[str]:
    times = [result.seconds.get(name) for name in columns]
    unit = "GB/s" if result.case.memory_bound else "GFLOP/s"
    return [
        result.case.name,
        *(f"{seconds * 1e3:#.3g}".rstrip(".") if seconds else "" for seconds in times),
        f"{ratio:.2f}" if (ratio := speedup(result)) else "",
        f"{result.rate / result.limit:.0%} of {result.limit:.0f} {unit}",
        *([f"{one_thread.seconds[OURS] / result.seconds[OURS]:.2f}"] if one_thread else []),
    ]


def show(results: list[Result], dtype: str, threads: int) -> None:
    chosen = [r for r in results if (r.case.dtype, r.threads) == (dtype, threads)]
    alone = {r.case.name: r for r in results if r.case.dtype == dtype and r.threads == 1 < threads}
    names = dict.fromkeys(name for result in chosen for name in result.seconds if name != LIMIT)
    columns = sorted(names, key=lambda name: CPU_PEERS.index(name) if name in CPU_PEERS else -1)
    header = ["case", *columns, "peer / attnc", "share of the limit"]
    header += ["over 1 thread"] * bool(alone)
    print(f"\n### {dtype}, {threads} thread{'s' * (threads > 1)}: milliseconds\n")
    print(markdown(header, [row(r, columns, alone.get(r.case.name)) for r in chosen]))

    prefill = [speedup(r) for r in chosen if r.case.name in ("bert", "vit", "gpt2", "llama")]
    if len(ratios := [ratio for ratio in prefill if ratio]) == 4:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean over bert, vit, gpt2 and llama: {mean:.2f}.")
    ours = {result.case.name: result.seconds[OURS] for result in chosen}
    if pairs := [f"{a} / {b} {ours[a] / ours[b]:.2f}" for a, b in RELATED if {a, b} <= set(ours)]:
        print(f"\nRatios of our own times: {', '.join(pairs)}.")
    if spellings := [f"{r.case.name} {r.ort_spelling}" for r in chosen if r.ort_spelling]:
        print(f"\nONNX Runtime's fastest spellings: {', '.join(spellings)}.")


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "onnxruntime")]
    processor = f"{model[1] if model else 'CPU'} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{processor}, {', '.join(versions)}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    add = parser.add_argument
    add("--filter", type=regex, default="", help="only cases named so")
    add("--dtypes", type=names_among(["f32", "bf16", "f16"]), default="f32,bf16")
    add("--threads", type=counts, default="1,2")
    add("--peers", type=names_among(CPU_PEERS), default=CPU_PEERS, help=",".join(CPU_PEERS))
    add("--flex-everywhere", action="store_true", help="also where SDPA has a fast path")
    add("--schedule", action="append", default=[], help="time this schedule too; may repeat")
    add("--rounds", type=int, default=7, help="turns that each contender takes")
    return parser.parse_args()


def counts(text: str) -> list[int]:
    numbers = [int(part) for part in text.split(",")]
    if min(numbers) < 1:
        raise ValueError(text)
    return numbers


def main() -> None:
    options = parse_options()
    cases = [
        c for dtype in options.dtypes for c in cpu_cases(dtype) if options.filter.search(c.name)
    ]
    layers = [c for t in options.dtypes for c in layer_cases(t) if options.filter.search(c.name)]
    retentions = [
        c
        for dtype in options.dtypes
        for c in retention_cases(dtype)
        if options.filter.search(c.name)
    ]
    if not (cases or layers or retentions) or options.rounds < 1:
        raise SystemExit("error: the options leave nothing to do")
    warnings.simplefilter("ignore")
    results = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        bench = Bench(options, Path(folder))
        for case in cases:
            print(f"{case.name} {case.dtype}", file=sys.stderr, flush=True)
            work = Workload(case, "cpu")
            try:
                results += [bench.measure(work, threads) for threads in options.threads]
            except CompileError as error:
                raise SystemExit(str(error)) from error
        layer_table = measure_layers(layers, options, Path(folder), bench.limits.multiply)
        retention_table = measure_retention(retentions, options, Path(folder))
    print(describe_machine())
    for dtype in options.dtypes if cases else []:
        for threads in options.threads:
            show(results, dtype, threads)
    if layers:
        print(f"\n### Whole layers: milliseconds\n\n{layer_table}")
    if retentions:
        print(f"\n### Retention: milliseconds\n\n{retention_table}")


if __name__ == "__main__":
    main()
