"""One case on the CPU: our kernel, its peers and the machine's limit take turns."""

import argparse
import ctypes
import importlib
import importlib.metadata
import math
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from bench.cases import CPU_PEERS, Case, names_among
from bench.machine import MCPU
from bench.timing import take_turn
from bench.workload import Contender, Workload
from harness import abi

OURS, LIMIT = "attnc", "limit"
#: A call this long repeats its time well enough to be trusted after fewer turns.
LONG_SECONDS = 0.5
#: A peer only has to compute the same thing. Some add up long rows with more error than we allow.
PEER_ROUNDINGS = 1000
#: IREE 3.14's results are wrong at a width of 256.
IREE_WIDEST = 128


@dataclass(frozen=True)
class Result:
    case: Case
    threads: int
    seconds: dict[str, float]
    #: GFLOP/s, or GB/s where memory is the bound: ours, and the machine's.
    rate: float
    limit: float
    ort_spelling: str

    @property
    def fastest_peer(self) -> str | None:
        peers = (name for name in self.seconds if name in CPU_PEERS)
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds[OURS] if peer else None


def _verify(work: Workload, name: str, contender: Contender) -> float:
    """Returns how long that took."""
    begin = time.perf_counter()
    try:
        work.verify(contender, PEER_ROUNDINGS * (name in CPU_PEERS))
    except AssertionError as error:
        raise SystemExit(f"error: {name} is wrong on {work.case.name}: {error}") from error
    return time.perf_counter() - begin


def _fastest_spelling(peer: str, work: Workload, threads: int) -> tuple[str, Contender] | None:
    def trial(spelling: tuple[str, Contender]) -> float:
        turns = 1 if _verify(work, peer, spelling[1]) > LONG_SECONDS else 2
        return min(take_turn(spelling[1]) for _ in range(turns))

    spellings = list(importlib.import_module(f"bench.{peer}").contenders(work, threads))
    if len(spellings) == 1:
        _verify(work, peer, spellings[0][1])
    return min(spellings, key=trial) if len(spellings) > 1 else next(iter(spellings), None)


class Contest:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        source, library = Path(__file__).with_name("limits.c"), folder / "limits.so"
        flags = ["-O2", f"-march={MCPU}", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library], check=True)
        self.limits = ctypes.CDLL(str(library))
        self.limits.multiply.restype = ctypes.c_double

    def _ours(self, work: Workload, threads: int) -> Iterator[tuple[str, Contender]]:
        for index, schedule in enumerate(["", *self._options.schedule]):
            library = self._folder / f"{work.case.graph.name}-{index}.so"
            if not library.exists():
                work.case.graph.compile(library, [f"--schedule={schedule}", f"--mcpu={MCPU}"])
            yield schedule or OURS, work.ours(str(library), abi.Context(threads))

    def _torch_peers(self, work: Workload, peers: list[str]) -> Iterator[tuple[str, Contender]]:
        case = work.case
        if "sdpa" in peers and not case.variant.score:
            yield "sdpa", work.sdpa()
        if "flex" in peers and (case.masked or case.variant.score or self._options.flex_everywhere):
            yield "flex", work.flex()

    def _limit(self, work: Workload, threads: int) -> tuple[Callable[[], object], float, float]:
        """A loop that runs at the case's ceiling, the work in it, and the work in the case."""
        if work.case.memory_bound_on_cpu:
            data = torch.cat([work.k, work.v])
            size = ctypes.c_size_t(data.nbytes)

            def scan() -> None:
                self.limits.scan(threads, ctypes.c_void_p(data.data_ptr()), size)

            return scan, data.nbytes, data.nbytes
        multiply = partial(self.limits.multiply, threads, work.case.dtype == "bf16")
        return multiply, multiply(), work.flops

    def _take_turns(self, contenders: dict[str, Contender]) -> dict[str, float]:
        seconds = dict.fromkeys(contenders, math.inf)
        for turn in range(1, self._options.rounds + 1):
            for name, contender in contenders.items():
                seconds[name] = min(seconds[name], take_turn(contender))
            if turn >= 2 and seconds[OURS] > LONG_SECONDS:
                break
            # A slow peer that is far behind another cannot change the outcome.
            best = min(seconds.get(peer, math.inf) for peer in CPU_PEERS)
            behind = [p for p in CPU_PEERS if seconds.get(p, 0) > max(2 * best, LONG_SECONDS)]
            contenders = {name: c for name, c in contenders.items() if name not in behind}
        return seconds

    def measure(self, work: Workload, threads: int) -> Result:
        torch.set_num_threads(threads)
        peers, shape = self._options.peers if work.case.has_peers else [], work.case.shape
        too_long = 4 * work.q.numel() * shape.keys > self._options.iree_gflop * 1e9
        if too_long or work.case.width > IREE_WIDEST:
            peers = [peer for peer in peers if peer != "iree"]
        contenders = dict([*self._ours(work, threads), *self._torch_peers(work, peers)])
        for name, contender in contenders.items():
            _verify(work, name, contender)
        spellings = {}
        for peer in ("ort", "openvino", "ggml", "iree"):
            if peer in peers and (fastest := _fastest_spelling(peer, work, threads)):
                spellings[peer], contenders[peer] = fastest

        contenders[LIMIT], limit_work, case_work = self._limit(work, threads)
        seconds = self._take_turns(contenders)
        rate, limit = case_work / seconds[OURS] / 1e9, limit_work / seconds[LIMIT] / 1e9
        return Result(work.case, threads, seconds, rate, limit, spellings.get("ort", ""))


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("torch", "onnxruntime", "openvino", "iree-base-compiler")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    processor = f"{model[1] if model else 'CPU'} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{processor}, {', '.join(versions)}"


def counts(text: str) -> list[int]:
    numbers = [int(part) for part in text.split(",")]
    if min(numbers) < 1:
        raise ValueError(text)
    return numbers


def add_contest_options(parser: argparse.ArgumentParser, iree_gflop: float) -> None:
    add = parser.add_argument
    add("--peers", type=names_among(CPU_PEERS), default=CPU_PEERS, help=",".join(CPU_PEERS))
    add("--flex-everywhere", action="store_true", help="also where SDPA has a fast path")
    add("--iree-gflop", type=float, default=iree_gflop, help="IREE is too slow for larger cases")
    add("--schedule", action="append", default=[], help="time this schedule too; may repeat")
    add("--rounds", type=int, default=7, help="turns that each contender takes")
