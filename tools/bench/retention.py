"""Retention, written quadratically for attnc and chunked by hand for PyTorch."""

import argparse
import math
import sys
from collections.abc import Iterator
from ctypes import byref
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.machine import MCPU
from bench.tables import markdown
from bench.timing import take_turn
from bench.workload import Contender, describe, from_numpy, to_numpy
from harness import abi, retention
from harness.arrays import load
from harness.graphs import scale_for
from harness.oracle import require_accurate
from harness.retention_graphs import Retention
from harness.sampling import Effort, Sampler, Shape
from harness.scratch import scratch_bytes

WIDTH = 64
PEER_CHUNKS = (32, 64, 128, 256)


@dataclass(frozen=True)
class RetentionCase:
    name: str
    dtype: str
    tokens: int
    norm: str = ""
    heads: int = 4

    @property
    def form(self) -> Retention:
        return Retention("op", self.dtype, WIDTH, WIDTH, self.norm)


def retention_cases(dtype: str) -> list[RetentionCase]:
    return [
        RetentionCase("retention", dtype, 4096),
        RetentionCase("retention-norm", dtype, 4096, "norm"),
        RetentionCase("retention-4x", dtype, 16_384),
        RetentionCase("retention-16x", dtype, 65_536),
    ]


class RetentionWorkload:
    def __init__(self, case: RetentionCase, folder: Path) -> None:
        self.case = case
        sampler = Sampler(np.random.default_rng(0), Effort(0, 0))
        arrays = retention.draw(case.form, sampler, Shape(1, case.heads, case.tokens, case.tokens))
        arrays["gamma"] = retention.gammas(case.heads)
        self._expected = [retention.evaluate(case.form, arrays, e)[0] for e in (True, False)]
        # Clones, as PyTorch's allocator aligns them.
        self._inputs = [from_numpy(arrays[name]).clone() for name in case.form.graph.arguments]
        self._output = torch.empty_like(self._inputs[2])
        self._library = folder / f"{case.form.graph.name}.so"
        if not self._library.exists():
            case.form.graph.compile(self._library, [f"--mcpu={MCPU}"])

    def verify_ours(self, contender: Contender) -> None:
        self._output.fill_(float("nan"))
        exact, unfused = self._expected
        require_accurate(to_numpy(contender()), exact, unfused)

    def verify_peer(self, contender: Contender) -> None:
        """More loosely, since in bf16 the peer also rounds its powers and its state."""
        exact = self._expected[0]
        error = np.abs(load(to_numpy(contender().contiguous())) - exact).max()
        assert error < abs(exact).max() * (1e-5 if self.case.dtype == "f32" else 0.05), error

    def ours(self, context: abi.Context) -> Contender:
        tensors = [*self._inputs, self._output]
        arguments = [byref(context), *(byref(describe(tensor)) for tensor in tensors)]
        entry = abi.function(str(self._library), "retention")

        def call() -> Any:
            entry(*arguments).check()
            return self._output

        return call

    def _tables(self, chunk: int) -> list[Any]:
        """D, and the decays of Q, of K and of the state. The scale is folded into the first two."""
        gamma, rows = self._inputs[3][:, None, None], torch.arange(chunk)[:, None]
        scale = scale_for(WIDTH)
        tables = [(gamma ** (rows - rows.T)).tril() * scale, gamma ** (rows + 1) * scale]
        tables += [gamma ** (chunk - 1 - rows), gamma**chunk]
        return [table.to(self._output.dtype) for table in tables]

    def _finish(self, out: Any) -> Any:
        return torch.nn.functional.layer_norm(out, (WIDTH,)) if self.case.norm else out

    def _looped(self, chunk: int, decay: Any, of_q: Any, of_k: Any, of_state: Any) -> Any:
        """One chunk after the other, which keeps all of them in the cache."""
        out = self._output[0]
        state = out.new_zeros(self.case.heads, WIDTH, WIDTH)
        for q, k, v, part in zip(
            *(tensor[0].split(chunk, 1) for tensor in (*self._inputs[:3], self._output)),
            strict=True,
        ):
            part.copy_(torch.bmm(q, state).mul_(of_q).baddbmm_(torch.bmm(q, k.mT).mul_(decay), v))
            state.mul_(of_state).baddbmm_((k * of_k).mT, v)
        return self._finish(self._output)

    def _batched(self, chunk: int, decay: Any, of_q: Any, of_k: Any, of_state: Any) -> Any:
        """Each product for all chunks at once, and a loop for the states alone."""
        q, k, v = (tensor[0].unflatten(1, (-1, chunk)) for tensor in self._inputs[:3])
        sums = (k * of_k[:, None]).mT @ v
        states = torch.empty_like(sums)
        states[:, 0] = 0
        each = states.unbind(1)
        for before, added, after in zip(each, sums.unbind(1), each[1:], strict=False):
            torch.addcmul(added, before, of_state, out=after)
        out = (q @ states).mul_(of_q[:, None]).flatten(0, 1)
        out.baddbmm_((q @ k.mT).mul_(decay[:, None]).flatten(0, 1), v.flatten(0, 1))
        return self._finish(out.view_as(self._output))

    def torch_spellings(self) -> Iterator[tuple[str, Contender]]:
        for chunk in PEER_CHUNKS:
            for name, form in [("looped", self._looped), ("batched", self._batched)]:
                yield f"{name}, chunks of {chunk}", partial(form, chunk, *self._tables(chunk))


def _measure(work: RetentionWorkload, threads: int, options: argparse.Namespace) -> list[str]:
    torch.set_num_threads(threads)
    contenders = {"attnc": work.ours(abi.Context(threads))}
    work.verify_ours(contenders["attnc"])
    spelling = ""
    if "sdpa" in options.peers:
        spelling, contenders["torch"] = min(work.torch_spellings(), key=lambda s: take_turn(s[1]))
        work.verify_peer(contenders["torch"])

    seconds = dict.fromkeys(contenders, math.inf)
    for _ in range(options.rounds):
        for name, contender in contenders.items():
            seconds[name] = min(seconds[name], take_turn(contender))
    case, ours, peer = work.case, seconds["attnc"], seconds.get("torch")
    return [
        *(case.name, case.dtype, str(threads)),
        *(f"{time * 1e3:#.3g}".rstrip(".") if time else "" for time in (ours, peer)),
        f"{peer / ours:.2f}" if peer else "",
        f"{ours / case.tokens / case.heads * 1e9:.0f}",
        f"{scratch_bytes(lambda context: work.ours(context)(), threads) / 1024:.0f}",
        spelling,
    ]


def measure_retention(cases: list[RetentionCase], options: argparse.Namespace, folder: Path) -> str:
    """Returns a table."""
    rows = []
    for case in cases:
        print(f"{case.name} {case.dtype}", file=sys.stderr, flush=True)
        work = RetentionWorkload(case, folder)
        rows += [_measure(work, threads, options) for threads in options.threads]
    header = ["case", "type", "threads", "attnc", "torch", "peer / attnc", "ns a row"]
    return markdown([*header, "scratch KiB", "fastest spelling"], rows)
