"""Times contenders on a GPU, in turns, so that all meet the same clocks and heat."""

import statistics
import warnings
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.cases import Case, LayerCase
from bench.gradients import GradientWorkload
from bench.layers import LayerWorkload
from bench.workload import Contender, Workload
from harness import abi
from harness.catalog import TABLES, bottom_right

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
ROUNDS = 7
TURN_SECONDS = 0.008
MOST_CALLS = 20
HEAD_START_CYCLES = 400_000  # for each call: more than Python takes to queue one
COPY = "copy"


def can_run(peer: str, case: Case | LayerCase) -> bool:
    """cuDNN takes a mask or a bias that is a tensor, and FlashAttention either causal mask."""
    if isinstance(case, LayerCase):
        return peer != "flex"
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


class Race:
    """One case. A contender enters by giving a right answer."""

    def __init__(self, case: Case | LayerCase) -> None:
        self.case = case
        self._contenders: dict[str, Contender] = {}

    def prepare(self) -> None:
        warnings.simplefilter("ignore")
        self._workload: Any = (
            LayerWorkload(self.case, device="cuda")
            if isinstance(self.case, LayerCase)
            else (GradientWorkload if self.case.wrt else Workload)(self.case, "cuda")
        )
        self._flops = self._workload.flops
        torch.cuda.empty_cache()

    def _enter(self, name: str, contender: Contender) -> None:
        self._workload.verify(contender)
        self._contenders[name] = contender

    def enter_kernel(self, label: str, library: str) -> None:
        context = abi.Context(stream=torch.cuda.current_stream().cuda_stream)
        self._enter(label, self._workload.ours(library, context))

    def enter_peer(self, peer: str) -> None:
        if peer == "flex":
            self._enter(peer, self._workload.flex())
            torch.cuda.empty_cache()
            return
        attention = self._workload.sdpa()

        def call() -> Any:
            with sdpa_kernel(BACKENDS[peer]):
                return attention()

        self._enter(peer, call)

    def run(self) -> dict[str, float]:
        """TFLOP/s, or for decoding the share of a copy's bandwidth, at each median time."""
        contenders = dict(self._contenders)
        if self.case.memory_bound:
            # Reading K and writing as much moves the same bytes as reading K and V.
            spare = torch.empty_like(self._workload.k)
            contenders[COPY] = lambda: spare.copy_(self._workload.k)
        calls = {
            name: max(2, min(MOST_CALLS, round(TURN_SECONDS / seconds_per_call(contender, 1))))
            for name, contender in contenders.items()
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(ROUNDS):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                times[name].append(seconds_per_call(contenders[name], calls[name]))
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        work = medians[COPY] if self.case.memory_bound else self._flops / 1e12
        return {name: work / seconds for name, seconds in medians.items()}
