"""A case's forward and backward pass together. Each contender returns the gradients."""

from functools import cached_property
from typing import Any

import torch

from bench.cases import Case
from bench.workload import Contender, Link, Workload
from harness import abi

ROWS_AT_ONCE = 1024
#: In roundings of the largest element. The bundle's checks hold our kernels to more.
TOLERANCE = 4


class GradientWorkload(Workload):
    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case, device)
        self._cotangent = self._tensors["d_0"] = torch.randn_like(self.q)
        self._sources = [(self._others | self._tensors)[name] for name in case.wrt]
        self._gradients = [torch.empty_like(source) for source in self._sources]
        self._results += self._gradients
        self._expected = self._solve_last_group()
        for source in self._sources:
            source.requires_grad_()

    def _solve_last_group(self) -> list[Any]:
        """dQ, dK and dV in float64, for the last head of K and V in the last sequence."""
        shape, variant, group = self.case.shape, self.case.variant, self.case.group
        q, k, v = leaves = [
            x[-1, -heads:].double().requires_grad_()
            for x, heads in [(self.q, group), (self.k, 1), (self.v, 1)]
        ]
        b, j = shape.batch - 1, torch.arange(shape.keys, device=self.device)
        h = torch.arange(shape.heads, device=self.device)[-group:, None, None]
        for i in torch.arange(shape.queries, device=self.device).split(ROWS_AT_ONCE):
            scores = q[:, i] @ k.mT * self.scale
            if variant.score:
                scores = variant.score(self._others, scores, b, h, i[:, None], j)
            if variant.visible:
                visible = variant.visible(self._others, b, h, i[:, None], j)
                scores = scores.masked_fill(~visible, -torch.inf)
            (scores.softmax(-1) @ v).backward(self._cotangent[-1, -group:][:, i].double())
        return [leaf.grad for leaf in leaves]

    def verify(self, contender: Contender, extra_roundings: int = 0) -> None:
        for gradient in self._gradients:
            gradient.fill_(float("nan"))
        gradients = contender()
        allowed = (TOLERANCE + extra_roundings) * torch.finfo(self.q.dtype).eps
        for name, gradient, exact in zip("qkv", gradients, self._expected, strict=False):
            error = (gradient[-1, -len(exact) :] - exact).abs().max() / exact.abs().max()
            if not error <= allowed:
                raise AssertionError(f"d{name} is off by {error:.2g} of its largest element")
        if not all(bool(gradient.isfinite().all()) for gradient in gradients):
            raise AssertionError("a gradient has elements that are unwritten or not finite")

    @cached_property
    def flops(self) -> int:
        """The backward pass has five useful products to the forward pass's two."""
        return super().flops * 7 // 2

    def ours(self, library: str, context: abi.Context, link: Link = abi.function) -> Contender:
        step = super().ours(library, context, link)

        def call() -> Any:
            step()
            return self._gradients

        return call

    def _differentiate(self, forward: Contender) -> Contender:
        return lambda: torch.autograd.grad(forward(), self._sources, self._cotangent)

    def sdpa(self) -> Contender:
        return self._differentiate(super().sdpa())

    def flex(self) -> Contender:
        return self._differentiate(super().flex())
