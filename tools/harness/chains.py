"""Graphs that take the less common ways through fusion and tiling."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness import ops
from harness.arrays import Array
from harness.builder import Body, Value, argument, generic, map_elements, read, where
from harness.graphs import Graph
from harness.problems import Check, Problem
from harness.sampling import Sampler, Shape
from harness.variants import Inputs

WIDTH = 16
SHAPES = [Shape(3, 2, 150, 200), Shape(3, 2, 2, 2100), Shape(2, 1, 20, 0)]
LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Chain:
    name: str
    #: The types of the arguments beyond Q, K and V.
    arguments: dict[str, str]
    #: From the products and those arguments.
    scores: Body
    #: Draws the arguments, given which keys of each sequence are not padding.
    extras: Callable[[Array], Inputs]
    #: Whether a sequence that is all padding gives zeros, and so never reads K or V.
    selects: bool = True

    def graph(self) -> Graph:
        q, k, v = (argument(name, f"?x?x?x{WIDTH}xf32") for name in "qkv")
        extras = [argument(*pair) for pair in self.arguments.items()]
        scores = self.scores(ops.dots(q, k), *extras)
        total = ops.logsumexp(scores)
        return Graph.of(self.name, [q, k, v, *extras], [ops.matmul(ops.softmax(scores), v), total])

    def problems(self, sampler: Sampler) -> Iterator[Problem]:
        """One sequence is padded on the right, one is all padding, one is padded on the left."""
        for shape in SHAPES:
            key = np.arange(shape.keys)
            cut = sampler.integer(shape.keys // 3, shape.keys // 2)
            real = np.array([key < cut, key < 0, key >= cut])[: shape.batch]
            inputs = self.extras(real) | {
                name: sampler.normal((shape.batch, shape.heads, length, WIDTH))
                for name, length in zip("qkv", (shape.queries, shape.keys, shape.keys), strict=True)
            }
            # Padding is never read, but for the rows that a finite mask covers wholly.
            unread = ~real if self.selects else ~real & real[:, :1]
            poisoned = {n: np.where(unread[:, None, :, None], np.nan, inputs[n]) for n in "kv"}
            yield Problem(str(shape), inputs | poisoned, partial(self.graph().evaluate, inputs))


def _per_key(real: Array, seen: float, hidden: float) -> Array:
    return np.where(real, seen, hidden).astype(np.float32)[:, None, None]


def _by_key(body: Body) -> Body:
    return lambda dots, mask: generic("bj->bhij", body, mask, into=dots)


def _within_bounds(dots: Value, bounds: Value) -> Value:
    def score(s: Value, b: Value, h: Value, i: Value, j: Value) -> Value:
        key = j.to("i32")
        return where((key < read(bounds, b, 0)) | (key >= read(bounds, b, 1)), -np.inf, s)

    return map_elements(dots, score)


def _draw_bounds(real: Array) -> Inputs:
    """Bounds far outside the keys mean what they say."""
    cut = real[0].sum()
    return {"bounds": np.array([[-(2**31), cut], [5, -7], [cut, 2**31 - 1]], np.int32)[: len(real)]}


CHAINS = [
    Chain(
        "boolean",
        {"mask": "?x1x1x?xi1", "factor": "f32"},
        lambda dots, mask, factor: ops.mask(ops.scale(dots, factor), mask),
        lambda real: {"mask": real[:, None, None], "factor": np.array(-0.3, np.float32)},
    ),
    Chain(
        "minus-infinity",
        {"mask": "?x1x1x?xf32", "offset": "index"},
        lambda dots, mask, offset: ops.mask(ops.causal(dots, offset), mask),
        lambda real: {"mask": _per_key(real, 0.5, -np.inf), "offset": np.array(90)},
    ),
    Chain(
        "finite-select",
        {"mask": "?x?xi1"},
        _by_key(lambda seen, s, *_: where(seen, s, -1e9)),
        lambda real: {"mask": real},
        selects=False,
    ),
    Chain(
        "finite-tensor",
        {"mask": "?x1x1x?xf32"},
        lambda dots, mask: ops.mask(ops.causal(dots, "bottom_right"), mask),
        lambda real: {"mask": _per_key(real, 0, LOWEST)},
        selects=False,
    ),
    Chain(
        "finite-product",
        {"mask": "?x?xi64"},
        _by_key(lambda seen, s, *_: s + (1 - seen.to("f32")) * -1e4),
        lambda real: {"mask": real.astype(np.int64)},
        selects=False,
    ),
    Chain("lengths", {"bounds": "?x2xi32"}, _within_bounds, _draw_bounds),
]


def checks() -> Iterator[Check]:
    for chain in CHAINS:
        yield Check(f"chains/{chain.name}", chain.graph(), chain.problems)
