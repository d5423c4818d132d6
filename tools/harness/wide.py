"""Heads wider than 256, and attentions of which only some operands are computed.

On a GPU, warps then share their rows, and K and V come by different ways.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from harness import ops
from harness.arrays import Array, store, type_of
from harness.builder import Value, argument, generate, part, read, sizes_of
from harness.graphs import Graph, scale_for, sdpa
from harness.oracle import softmax
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape, lay_out

PAGE = 16
SPARE_KEYS = 7


@dataclass(frozen=True)
class Head:
    """Causal attention with one head of K and V, whose last keys are hidden and NaN."""

    dtype: str
    dk: int
    dv: int
    #: Which of "qkv" are bytes, with a scale for each row.
    scaled: str = ""
    #: V is K's first columns.
    latent: bool = False
    paged: bool = False
    bias: bool = False
    #: The output is normalised in so many groups.
    groups: int = 0

    @property
    def name(self) -> str:
        flags = [flag for flag in ("latent", "paged", "bias", "groups") if getattr(self, flag)]
        bytes_ = [f"{self.scaled}8"] * bool(self.scaled)
        return "-".join([*flags, *bytes_, self.dtype, f"d{self.dk}v{self.dv}"])

    @property
    def widths(self) -> dict[str, int]:
        return {"q": self.dk, "k": self.dk} | ({} if self.latent else {"v": self.dv})

    def _matrix(self, name: str, inputs: dict[str, Value]) -> Value:
        rows = "?x?x?" if name == "q" else f"?x1x{PAGE if self.paged else '?'}"
        stored = "i8" if name in self.scaled else self.dtype
        x = numbers = inputs[name] = argument(name, f"{rows}x{self.widths[name]}x{stored}")
        if name in self.scaled:
            scales = inputs[f"{name}_scale"] = argument(f"{name}_scale", f"{rows}xf32")
            x = generate(
                sizes_of(numbers),
                lambda *at: (read(numbers, *at).to("f32") * read(scales, *at[:-1])).to(self.dtype),
            )
        return ops.paged(x, inputs["table"]) if self.paged and name != "q" else x

    def graph(self) -> Graph:
        inputs = {"past": argument("past", "index")}
        if self.paged:
            inputs["table"] = argument("table", "?x?xi32")
        q, k, *own = (self._matrix(name, inputs) for name in self.widths)
        scores = ops.scale(ops.dots(q, k), scale_for(self.dk))
        if self.bias:
            inputs["bias"] = argument("bias", "1x?x?x?xf32")
            scores = ops.mask(scores, inputs["bias"])
        weights = ops.softmax(ops.causal(scores, inputs["past"]))
        out = ops.matmul(weights, own[0] if own else part(k, 3, 0, self.dv))
        if self.groups:
            out = ops.norm(out, groups=self.groups)
        return Graph.of(self.name, list(inputs.values()), [out])

    def draw(self, sampler: Sampler, shape: Shape) -> dict[str, Array]:
        slots = -(-(shape.keys + SPARE_KEYS) // PAGE)
        inputs = {"past": np.array(shape.keys - shape.queries, np.int64)}
        if self.bias:
            inputs["bias"] = sampler.normal((1, shape.heads, shape.queries, slots * PAGE))
        for name, width in self.widths.items():
            rows = (
                shape.batch,
                *((shape.heads, shape.queries) if name == "q" else (1, slots * PAGE)),
            )
            if name in self.scaled:
                inputs[name] = sampler.rng.integers(-128, 128, (*rows, width), np.int8)
                inputs[f"{name}_scale"] = sampler.rng.uniform(0.005, 0.02, rows).astype(np.float32)
            else:
                inputs[name] = sampler.normal((*rows, width), self.dtype)
        return inputs

    def arrange(self, inputs: dict[str, Array], keys: int | None = None) -> dict[str, Array]:
        """What the graph takes, with NaN from row `keys` on, and the pages in reverse."""
        arranged = dict(inputs)
        for name in (name for name in inputs if name[0] in "kv"):
            x = arranged[name] = inputs[name].copy()
            if keys is not None and x.dtype != np.int8:
                x[:, :, keys:] = store(np.nan, type_of(x))
            if self.paged:
                pages = arranged[name] = x.reshape(-1, 1, PAGE, *x.shape[3:])[::-1].copy()
                arranged["table"] = (
                    np.arange(len(pages), dtype=np.int32)[::-1].reshape(len(x), -1).copy()
                )
        return arranged

    def check(self) -> Check:
        graph = self.graph()

        def problems(sampler: Sampler) -> Iterator[Problem]:
            # For decoding, for shares and for prefill.
            shapes = [Shape(1, 5, 1, 530), Shape(1, 20, 1, 270), Shape(2, 1, 70, 75)]
            for number, shape in enumerate([*shapes, Shape(2, 2, 3, 40), Shape(1, 2, 19, 40)]):
                dense = self.draw(sampler, shape)
                given = self.arrange(dense, shape.keys)
                movable = [
                    name for name, x in given.items() if x.ndim > 1 and number >= len(shapes)
                ]
                layouts = {name: sampler.layout() for name in movable}
                given |= {name: lay_out(given[name], layout) for name, layout in layouts.items()}
                expected = partial(graph.evaluate, self.arrange(dense))
                yield Problem(f"{shape}, {layouts}", given, expected, largest_score=4)

        return Check(f"wide/{self.name}", graph, problems)


HEADS = [
    Head("bf16", 576, 576),
    Head("f16", 320, 299, bias=True),
    Head("f32", 576, 576),
    Head("f32", 264, 300, bias=True),
    Head("bf16", 576, 40),
    Head("bf16", 40, 330, groups=3),
    Head("bf16", 576, 512, latent=True, paged=True),
    Head("f16", 576, 512, "k", latent=True, paged=True),
    Head("bf16", 96, 64, latent=True, bias=True),
    Head("bf16", 96, 64, "k", latent=True, bias=True),
    Head("bf16", 64, 32, "qk", bias=True),
    Head("f16", 32, 12, "v", bias=True),
    Head("f32", 576, 520, "kv"),
]


def _with_gradients(inputs: dict[str, Array], exact: bool) -> list[Array]:
    real: type[np.floating] = np.float64 if exact else np.float32
    q, k, v, g = (x.astype(real) for x in inputs.values())
    scale = scale_for(q.shape[-1])
    p, _ = softmax(q @ k.swapaxes(-1, -2) * scale)
    dp = g @ v.swapaxes(-1, -2)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
    return [p @ v, ds @ k, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ g]


def _gradient_problems(width: int, sampler: Sampler) -> Iterator[Problem]:
    rows = {"q": 5, "k": 9, "v": 9, "d_0": 5}
    inputs = {name: sampler.normal((1, 2, count, width)) for name, count in rows.items()}
    yield Problem("", inputs, partial(_with_gradients, inputs), largest_score=4)


def checks() -> Iterator[Check]:
    yield from (head.check() for head in HEADS)
    # On a GPU, such a head does not fuse if it has gradients.
    graph = replace(sdpa("plain", "f32", 576), name="gradient-d576", fuses=False, wrt=tuple("qkv"))
    yield Check(f"wide/{graph.name}", graph, partial(_gradient_problems, 576))
