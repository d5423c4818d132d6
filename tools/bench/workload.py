"""A case's tensors in PyTorch, and the calls that compute attention on them."""

from collections.abc import Callable
from ctypes import byref
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right

from bench.cases import Case
from harness import abi
from harness.arrays import STORAGE, Array
from harness.catalog import bottom_right
from harness.graphs import scale_for
from harness.oracle import require_accurate
from harness.sampling import Effort, Sampler

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
VERIFIED_ROWS = 48

#: Makes one whole call, and returns the output as [batch, heads, queries, width], or a function
#: that fetches it, where that would cost time which is not the contender's.
Contender = Callable[[], Any]
#: Gives the entry point of this name in a library, as `abi.function` does.
Link = Callable[[str, str], Any]


def to_numpy(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        return to_numpy(tensor.view(torch.int16)).view(STORAGE["bf16"])
    return np.asarray(tensor.cpu().numpy())


def from_numpy(array: Array) -> Any:
    if array.dtype == STORAGE["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def describe(tensor: Any) -> abi.Tensor:
    dtype = to_numpy(torch.empty(0, dtype=tensor.dtype)).dtype
    return abi.describe(tensor.data_ptr(), dtype, tensor.shape, tensor.stride())


class Workload:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        shape = case.shape
        torch.manual_seed(0)
        self.q, self.k, self.v = (
            torch.randn(shape.batch, heads, length, case.width, device=device).to(TYPES[case.dtype])
            for heads, length in [(shape.heads, shape.queries)]
            + [(shape.heads // case.group, shape.keys)] * 2
        )
        self.scale = scale_for(case.width)
        self._output = torch.empty_like(self.q)
        self._tensors = {"q": self.q, "k": self.k, "v": self.v}
        self._results = [self._output]
        self._extras = case.extras | case.tables(shape)
        #: What the variant's functions read.
        self._others: dict[str, Any] = {"queries": shape.queries, "keys": shape.keys} | {
            name: from_numpy(array).to(device) if array.ndim else array.item()
            for name, array in self._extras.items()
        }
        self._samples = [self._sample(0, 0), self._sample(shape.batch - 1, shape.heads - 1)]

    def _sample(self, b: int, h: int) -> tuple[Any, Array, Array]:
        """The oracle's answers for some rows of one head."""
        shape = self.case.shape
        rows = np.unique(np.linspace(0, shape.queries - 1, VERIFIED_ROWS).astype(int))
        index = (b, h, torch.from_numpy(rows))
        kv = (b, h // self.case.group)
        parts = {"q": self.q[index], "k": self.k[kv], "v": self.v[kv]}
        inputs = {name: to_numpy(part)[None, None] for name, part in parts.items()}
        known = {"queries": shape.queries, "keys": shape.keys, **self._extras, **inputs}
        at = (np.array(b), np.array(h), rows[:, None], np.arange(shape.keys))
        exact, unfused = (self.case.variant.evaluate(known, e, at).output for e in (True, False))
        return index, exact[0, 0], unfused[0, 0]

    def verify(self, contender: Contender, extra_roundings: int = 0) -> None:
        self._output.fill_(float("nan"))
        output = contender()
        output = (output() if callable(output) else output).to(self.q.dtype)
        for index, exact, unfused in self._samples:
            require_accurate(to_numpy(output[index]), exact, unfused, extra_roundings)
        if not bool(output.isfinite().all()):
            raise AssertionError("the output has elements that are unwritten or not finite")

    def visible(self, batch: int, rows: slice = slice(None)) -> Any:
        """The [queries, keys] mask of a batch element, which no timed variant varies by head."""
        shape = self.case.shape
        i, j = (
            torch.arange(n, dtype=torch.int32, device=self.device)
            for n in (shape.queries, shape.keys)
        )
        assert self.case.variant.visible
        mask = self.case.variant.visible(self._others, batch, 0, i[rows, None], j)
        return mask.expand(len(i[rows]), shape.keys)

    @cached_property
    def flops(self) -> int:
        """Useful work only: 4 d for each visible pair."""
        shape = self.case.shape
        pairs = shape.batch * shape.queries * shape.keys
        if self.case.variant.visible:
            pairs = sum(
                int(self.visible(b, slice(first, first + 1024)).count_nonzero())
                for b in range(shape.batch)
                for first in range(0, shape.queries, 1024)
            )
        return 4 * self.case.width * shape.heads * pairs

    @cached_property
    def _arguments(self) -> list[Any]:
        """What the graph takes. Scalars stay on the host."""
        case = self.case
        tensors, arrays = dict(self._tensors), self._extras
        if case.variant.arrange:
            sampler = Sampler(np.random.default_rng(0), Effort(0, 0))
            whole = arrays | {name: to_numpy(tensor) for name, tensor in tensors.items()}
            arrays = case.variant.arrange(sampler, whole)
        for name in arrays.keys() & case.graph.arguments:
            tensors[name] = from_numpy(arrays[name]).to(self.device if arrays[name].ndim else "cpu")
        return [tensors[name] for name in case.graph.arguments]

    def ours(self, library: str, context: abi.Context, link: Link = abi.function) -> Contender:
        tensors = [*self._arguments, *self._results]
        arguments = [byref(context), *(byref(describe(tensor)) for tensor in tensors)]
        entry = link(library, self.case.graph.entry)

        def call() -> Any:
            entry(*arguments).check()
            return self._output

        return call

    def sdpa(self) -> Contender:
        """PyTorch's scaled_dot_product_attention; masks that it has no flag for are dense."""
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": self.case.group > 1}
        if self.case.causal:
            options["is_causal"] = True
        elif "mask" in self._others:
            options["attn_mask"] = self._others["mask"]
        elif self.case.masked and self.case.variant.visible is bottom_right:
            options["attn_mask"] = causal_lower_right(self.case.shape.queries, self.case.shape.keys)
        elif self.case.masked:
            masks = [self.visible(b) for b in range(self.case.shape.batch)]
            options["attn_mask"] = torch.stack(masks)[:, None]
        attention = torch.nn.functional.scaled_dot_product_attention
        return lambda: attention(self.q, self.k, self.v, **options)

    def flex(self) -> Contender:
        """Compiled FlexAttention, for this shape alone. Its block mask is built beforehand."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        shape, others = self.case.shape, self._others
        visible, score = self.case.variant.visible, self.case.variant.score
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": self.case.group > 1}
        if visible and (self.case.causal or self.case.masked):
            options["block_mask"] = create_block_mask(
                lambda b, h, i, j: visible(others, b, h, i, j),
                *(shape.batch, None, shape.queries, shape.keys),
                device=self.device,
            )
        if score:
            options["score_mod"] = lambda s, b, h, i, j: score(others, s, b, h, i, j)
        torch._dynamo.config.recompile_limit = 256
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        return lambda: compiled(self.q, self.k, self.v, **options)
