"""The tensors of a GraphCase, and the calls that compute its graph on them."""

import importlib
from ctypes import byref
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bench.gpu_cases import GraphCase
from bench.workload import Contender, Link, from_numpy, to_numpy
from harness import abi
from harness.arrays import Array, store
from harness.graphs import scale_for
from harness.oracle import MismatchError, require_accurate
from harness.sampling import Effort, Sampler
from harness.variants import Inputs

#: Of the largest element, for peers and for products of fp8, which round what the twin does not.
TOLERANCE = 0.05


class GraphWorkload:
    def __init__(self, case: GraphCase, device: str) -> None:
        self.case, self._device = case, device
        drawn = case.draw(Sampler(np.random.default_rng(0), Effort(0, 0)), case.shape)
        self._inputs = {name: drawn[name] for name in case.graph.arguments}
        self._exact, self._unfused = (case.graph.evaluate(self._inputs, e) for e in (True, False))
        # A recurrence's state is the only result that has another type than Q.
        first, *others = self._unfused
        results = [store(first, "bf16"), *others]
        arrays = [*self._inputs.values(), *results]
        self._dtypes = [array.dtype for array in arrays]
        self._tensors = [self._repeat(array) for array in arrays]
        self._results = self._tensors[len(self._inputs) :]
        self.flops = case.flops * case.copies[0] * case.copies[1]
        self.bytes = sum(tensor.nbytes for tensor in self._tensors)

    def _repeat(self, array: Array) -> Any:
        """Scalars stay on the host, and fp8 numbers pass for bytes."""
        if array.ndim == 0:
            return from_numpy(array)
        tensor = from_numpy(array.view(np.uint8) if array.dtype.names else array)
        copies = [*self.case.copies, *[1] * array.ndim][: array.ndim]
        return tensor.to(self._device).repeat(*copies)

    def verify(self, contender: Contender) -> None:
        """Ours gives all results, and a peer the first."""
        for result in self._results:
            result.fill_(float("nan"))
        results = contender()
        for result, exact, unfused in zip(results, self._exact, self._unfused, strict=False):
            heads = exact.shape[1]
            for copy in (result[:1, :heads], result[-1:, -heads:]):
                if results is self._results and not self.case.graph.gpu_schedule:
                    require_accurate(to_numpy(copy), exact, unfused, largest_score=4)
                    continue
                error = abs(to_numpy(copy.float()) - exact).max() / abs(exact).max()
                if not error <= TOLERANCE:
                    raise MismatchError(f"off by {error:.2g} of the largest element")
            if not bool(result.isfinite().all()):
                raise MismatchError("a result has elements that are unwritten or not finite")

    def ours(self, library: str, context: abi.Context, link: Link = abi.function) -> Contender:
        described = [
            abi.describe(x.data_ptr(), dtype, x.shape, x.stride())
            for x, dtype in zip(self._tensors, self._dtypes, strict=True)
        ]
        arguments = [byref(context), *map(byref, described)]
        entry = link(library, self.case.graph.entry)

        def call() -> Any:
            entry(*arguments).check()
            return self._results

        return call

    @cached_property
    def _given(self) -> dict[str, Any]:
        inputs: Inputs = self.case.for_peers(self._inputs)
        return {name: self._repeat(array) for name, array in inputs.items()}

    def sdpa(self) -> Contender:
        q, k, v = (self._given[name] for name in "qkv")
        options = {"is_causal": q.shape[2] > 1, "enable_gqa": q.shape[1] > k.shape[1]}
        attention = torch.nn.functional.scaled_dot_product_attention
        return lambda: [attention(q, k, v, scale=scale_for(q.shape[3]), **options)]

    def eager(self) -> Contender:
        """A projection; or latent attention, where the heads of a query are the rows."""
        if "w" in self._given:
            operands = [self._given[name] for name in ("x", "w", "bias")]
            return lambda: [torch.nn.functional.linear(*operands)]
        q, k, v = (self._given[name] for name in "qkv")
        rows = q.transpose(1, 2)
        scale = scale_for(q.shape[3])
        return lambda: [((rows * scale @ k.mT).softmax(-1) @ v).transpose(1, 2)]

    def fla(self, module: str = "fla.ops") -> Contender:
        """flash-linear-attention's function for the case's model. It has tokens before heads."""
        given = dict(self._given)
        state = given.pop("state")
        operands = [x.transpose(1, 2).contiguous() for x in given.values()]
        # A gate for each token has no width.
        operands = [x.squeeze(-1) if x.dim() == 4 else x for x in operands]
        form = "chunk" if self.case.shape.queries > 1 else "fused_recurrent"
        model = self.case.name.partition("-")[0]
        function = getattr(importlib.import_module(module), f"{form}_{model}")
        options = {"initial_state": state, "output_final_state": True}
        return lambda: [function(*operands, **options)[0].transpose(1, 2)]
