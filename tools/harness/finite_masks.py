"""Finite masks are arithmetic: a score or a bias that is high enough outweighs one."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from harness import ops
from harness.builder import Body, argument, map_elements, read, where
from harness.graphs import Graph
from harness.problems import Check, Problem
from harness.sampling import Sampler

WIDTH, HEADS, KEYS = 16, 4, 400

#: A score, from the product, the key's bias, and whether the key is hidden.
SCORES: dict[str, Body] = {
    "added": lambda s, bias, hidden: s + where(hidden, -1e4, 0),
    "table": lambda s, bias, hidden: s + bias,
    "subtracted": lambda s, bias, hidden: where(hidden, -1e4, 0) - s,
    "biased": lambda s, bias, hidden: where(hidden, -1e4, s) + bias,
}


def _graph(name: str, dtype: str) -> Graph:
    q, k, v = (argument(x, f"?x?x?x{WIDTH}x{dtype}") for x in "qkv")
    bias = argument("bias", "?xf32")
    dots = ops.dots(q, k, grouped=True)
    scores = map_elements(dots, lambda s, b, h, i, j: SCORES[name](s, read(bias, j), j > i))
    out = ops.matmul(ops.softmax(scores), v, grouped=True)
    return Graph.of(f"finite-{name}-{dtype}", [q, k, v, bias], [out])


def _problems(graph: Graph, name: str, dtype: str, sampler: Sampler) -> Iterator[Problem]:
    """One late key of the last head gets a product, or a bias, of about 20,000."""
    for queries in (2, 40):
        for high in ("nothing", "product", "negative product", "bias"):
            inputs = {
                "q": sampler.normal((1, HEADS, queries, WIDTH), dtype),
                "k": sampler.normal((1, HEADS // 2, KEYS, WIDTH), dtype),
                "v": sampler.normal((1, HEADS // 2, KEYS, WIDTH), dtype),
                "bias": np.zeros(KEYS, np.float32),
            }
            key = sampler.integer(300, KEYS - 1)
            if high == "bias":
                inputs["bias"][key] = 2e4
            elif high != "nothing":
                inputs["q"][0, -1, :, 0] = 4
                inputs["k"][0, -1, key, 0] = 5e3 if high == "product" else -5e3
            if name == "table":
                inputs["bias"][200:] -= 1e4
            yield Problem(f"{queries} queries, {high}", inputs, partial(graph.evaluate, inputs))


def checks() -> Iterator[Check]:
    for name, dtype in [*((name, "f32") for name in SCORES), ("added", "f16")]:
        graph = _graph(name, dtype)
        yield Check(f"finite/{name}-{dtype}", graph, partial(_problems, graph, name, dtype))
