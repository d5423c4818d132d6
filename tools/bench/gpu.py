"""Times contenders on a GPU, in turns, so that all meet the same clocks and heat."""

import importlib.util
import statistics
import time
import warnings
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.cases import LayerCase
from bench.gpu_cases import AnyCase, GraphCase
from bench.gradients import GradientWorkload
from bench.graph_workload import GraphWorkload
from bench.layers import LayerWorkload
from bench.mirror import Mirror
from bench.workload import Contender, Workload
from harness import abi
from harness.catalog import TABLES, bottom_right
from harness.devices import Cuda

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
ROUNDS = 7
TURN_SECONDS = 0.008
MOST_CALLS = 20
HEAD_START_CYCLES = 400_000  # for each call: more than Python takes to queue one
COPY = "copy"


def can_run(peer: str, case: AnyCase) -> bool:
    """cuDNN takes a mask or a bias that is a tensor, and FlashAttention either causal mask."""
    if not torch.cuda.is_available():
        return False
    if isinstance(case, GraphCase):
        return peer in case.peers and (peer != "fla" or bool(importlib.util.find_spec("fla")))
    if isinstance(case, LayerCase) or peer not in (*BACKENDS, "flex"):
        return peer in BACKENDS
    if not case.has_peers or peer == "flex":
        return case.has_peers
    if case.variant in TABLES.values():
        return peer == "cudnn"
    return not case.variant.score and (not case.masked or case.variant.visible is bottom_right)


def seconds_per_call(contender: Contender, calls: int) -> float:
    """The device idles while the calls are queued, so that Python's time is not counted."""
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES * (calls + 1))
    contender()
    begin.record()
    for _ in range(calls):
        contender()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3 / calls


def _create_workload(case: AnyCase, device: str) -> Any:
    if isinstance(case, LayerCase):
        return LayerWorkload(case, device=device)
    if isinstance(case, GraphCase):
        return GraphWorkload(case, device)
    return (GradientWorkload if case.wrt else Workload)(case, device)


class Race:
    """One case. A contender enters by giving a right answer.

    Where PyTorch has no CUDA, only our kernels run, and the host's clock times them.
    """

    def __init__(self, case: AnyCase, device: Cuda, rounds: int = ROUNDS) -> None:
        self.case, self._device, self._rounds = case, device, rounds
        self._has_cuda = torch.cuda.is_available()
        self._contenders: dict[str, Contender] = {}

    def prepare(self) -> None:
        warnings.simplefilter("ignore")
        self._workload = _create_workload(self.case, "cuda" if self._has_cuda else "cpu")
        self._flops = self._workload.flops
        torch.cuda.empty_cache()

    def _enter(self, name: str, contender: Contender) -> None:
        self._workload.verify(contender)
        self._contenders[name] = contender

    def enter_kernel(self, label: str, library: str) -> None:
        if self._has_cuda:
            context = abi.Context(stream=torch.cuda.current_stream().cuda_stream)
            self._enter(label, self._workload.ours(library, context))
        else:
            link = partial(Mirror, self._device)
            self._enter(label, self._workload.ours(library, abi.Context(), link=link))

    def enter_peer(self, peer: str) -> None:
        if peer not in BACKENDS:
            self._enter(peer, getattr(self._workload, peer)())
            torch.cuda.empty_cache()
            return
        attention = self._workload.sdpa()

        def call() -> Any:
            with sdpa_kernel(BACKENDS[peer]):
                return attention()

        self._enter(peer, call)

    def _time(self, contender: Contender, calls: int) -> float:
        if self._has_cuda:
            return seconds_per_call(contender, calls)
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        self._device.synchronize()
        return (time.perf_counter() - start) / calls

    def _copy(self) -> Contender:
        """Moves as many bytes as the case must: it reads half, and writes half."""
        workload = self._workload
        half = workload.bytes // 2 if isinstance(self.case, GraphCase) else workload.k.nbytes
        source, target = (torch.zeros(half, dtype=torch.uint8, device="cuda") for _ in range(2))
        return lambda: target.copy_(source)

    def run(self) -> dict[str, Any]:
        """Each contender's median "seconds", the case's "flops", and perhaps those of a "copy"."""
        contenders = dict(self._contenders)
        if self.case.memory_bound and self._has_cuda:
            contenders[COPY] = self._copy()
        calls = {
            name: max(2, min(MOST_CALLS, round(TURN_SECONDS / self._time(contender, 1))))
            for name, contender in contenders.items()
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(self._rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                times[name].append(self._time(contenders[name], calls[name]))
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        return {"copy": medians.pop(COPY, None), "flops": self._flops, "seconds": medians}
